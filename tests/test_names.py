"""Tables are read by name, and what is ambiguous in them is refused with its cause."""

import copy
import datetime as dt

import hypothesis
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import strategies as st
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from jaxkern import bayesopt, observe, plot
from tests.conformance.checks import reloaded

RNG = np.random.default_rng(0)
AREA, AGE, NOISE = RNG.uniform(50, 200, 12), RNG.uniform(0, 50, 12), RNG.normal(size=12)
HOUSES, PRICE = {"area": AREA, "age": AGE}, 3 * AREA - 2 * AGE
FUEL, CODES = ["wind", "coal", "hydro"] * 4, np.array([2, 0, 1] * 4)
DAYS = np.datetime64("2024-01-01", "us") + np.arange(12).astype("m8[D]")
TABLE = {"note": ["a", None, "A "] * 4, "y": NOISE, "fuel": FUEL, "day": DAYS} | HOUSES
LINEAR = jk.GP(jk.Linear(), noise_variance=1e-4)
SMOOTH = jk.GP(jk.RBF([60.0, 20.0]), noise_variance=0.1)


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def frame(request):
    return request.param


def means(gp, X, y=NOISE, new=None):
    return jk.predict(jk.condition(gp, X, y), X if new is None else new).mean


def centres(X, kernel=jk.Categorical(20)):
    return np.asarray(jk.KernelFunction(kernel, X).centers)[:, 0]


def test_swapped_columns_give_the_same_price_through_jit_and_files(frame, tmp_path):
    posterior = jk.condition(LINEAR, frame(HOUSES), PRICE)
    new, row = frame({"age": [10.0], "area": [150.0]}), pd.Series({"age": 10, "area": 150})
    f = posterior.mean_function
    found = [
        jk.predict(posterior, new).mean[0],
        jax.jit(lambda posterior: jk.predict(posterior, new).mean[0])(posterior),
        jk.predict(jax.jit(lambda same: same)(posterior), new).mean[0],
        jk.predict(reloaded(posterior, tmp_path, None), new).mean[0],
        jk.predict(posterior, row).mean[0],
        jk.predict(posterior, [[150, 10]]).mean[0],
        *(f(row), f(row.to_dict()), f(new)),
    ]
    assert_allclose(found, 430, rtol=1e-5)
    for name in ("Area", "id"):
        with pytest.raises(ValueError, match=f"lacks the column 'area'.*'{name}'"):
            jk.predict(posterior, frame({name: [150.0], "age": [10.0]}))
        with pytest.raises(ValueError, match="lacks the column 'area'"):
            f(row.rename({"area": name}))


@hypothesis.given(
    *[st.permutations(list(TABLE))] * 2, st.sampled_from([pd.DataFrame, pl.DataFrame])
)
@hypothesis.settings(max_examples=8)
def test_the_order_of_a_frames_columns_changes_nothing(first, second, frame):
    def kernel(numbers, labels):
        return jk.Columns(SMOOTH.kernel, numbers) * jk.Columns(jk.Categorical(3), labels)

    X, Z = (frame({name: TABLE[name] for name in order}) for order in (first, second))
    expected = jk.gram(kernel([0, 1], [2]), np.c_[AREA, AGE, CODES])
    assert_allclose(jk.gram(kernel(["area", "age"], ["fuel"]), X, Z), expected)


def test_a_fitted_model_reads_later_frames_by_name(frame, tmp_path):
    fitted = jk.fit(SMOOTH, frame(HOUSES), NOISE, frozen="kernel").model
    swapped = frame({"age": AGE, "area": AREA})
    plain = jk.GP(fitted.kernel, noise_variance=fitted.noise_variance)
    assert_allclose(
        means(reloaded(fitted, tmp_path, None), swapped), means(plain, np.c_[AREA, AGE])
    )
    assert "lengthscale={'area': 60, 'age': 20}" in repr(fitted)
    with pytest.raises(ValueError, match=r"3 column.*\['area', 'age'\]"):
        jk.condition(fitted, np.c_[AREA, AGE, AGE], NOISE)


def test_outputs_and_their_gaps_are_read_by_name(frame):
    gp, Y = jk.MultiOutputGP(jk.RBF(60.0), 2), np.c_[NOISE, 5 + AGE]
    kept = np.c_[np.arange(12) > 2, np.arange(12) < 9]
    posterior = jk.condition(gp, AREA, frame({"a": Y[:, 0], "b": Y[:, 1]}))
    y, where = (frame({"b": each[:, 1], "a": each[:, 0]}) for each in (Y, kept))
    found = jk.condition(posterior.model, AREA, y, where=where), jk.update(posterior, AGE, y)
    expected = jk.condition(gp, AREA, Y, where=kept), jk.update(posterior, AGE, Y)
    for pair in zip(found, expected, strict=True):
        assert_allclose(*(jk.predict(each, AREA).mean for each in pair))
    for prediction in (jk.predict(posterior, AREA), jk.leave_one_out(posterior.model, AREA, y)):
        assert_array_equal(prediction.log_density(y), prediction.log_density(Y))


@pytest.mark.parametrize("name", ["y", "where", "y_variance"])
def test_a_series_in_another_order_than_the_frame_is_refused(name):
    X = pd.DataFrame(HOUSES)
    given = {"y": NOISE, "where": AREA > 60, "y_variance": AGE}
    for verb in (jk.condition, jk.fit, jk.leave_one_out):
        with pytest.raises(ValueError, match=f"X and {name} have the same labels"):
            verb(SMOOTH, X.sort_values("area"), **given | {name: pd.Series(given[name])})


def test_estimators_refuse_such_a_series_too_and_other_labels_go_by_position():
    X, y = pd.DataFrame(HOUSES), pd.Series(NOISE > 0)
    for estimator in (jk.svm, jk.interpolate):
        with pytest.raises(ValueError, match="another order"):
            estimator(SMOOTH.kernel, X[::-1], y)
    with pytest.raises(ValueError, match="another order"):
        bayesopt.suggest(jax.random.key(0), X[::-1], pd.Series(NOISE), [[0, 200], [0, 50]])
    assert_array_equal(means(SMOOTH, X, pd.Series(NOISE, X.index + 5)), means(SMOOTH, X))


def test_a_fit_fixes_the_codes_and_needs_every_output(frame):
    def model(count):
        return jk.GP(jk.Columns(jk.Coregional(count, variance=np.arange(1, count + 1) ** 2), [0]))

    fitted = jk.fit(model(3), frame({"fuel": FUEL}), NOISE, frozen="kernel").model
    later, kept = frame({"fuel": ["wind", "hydro"] * 6}), CODES > 0
    assert_allclose(jk.predict(copy.copy(fitted), later).variance[:2], [9, 4])
    assert_allclose(means(fitted, later), means(fitted, [2, 1] * 6))
    with pytest.raises(ValueError, match="no row of Coregional's output 'coal'"):
        jk.fit(fitted, frame({"fuel": FUEL}), NOISE, where=kept)
    with pytest.raises(ValueError, match="no row of Coregional's output 3"):
        jk.fit(model(4), CODES, NOISE)


def test_a_label_that_the_fit_did_not_meet_takes_the_next_code(frame):
    gp = jk.condition(jk.GP(jk.Categorical(3)), frame({"fuel": ["wind", "hydro"] * 6}), NOISE).model
    found = jk.condition(gp, frame({"fuel": FUEL}), NOISE).mean_function.centers
    assert_array_equal(found[:3, 0], [1, 2, 0])


def test_categories_of_numbers_are_labels():
    stations = pd.Series([1040, 7, 512, 7], dtype="category", name="station")
    f = jk.KernelFunction(jk.Categorical(3), stations, [1.0, 2.0, 3.0, 4.0])
    assert_array_equal(f.centers[:, 0], [2, 0, 1, 0])
    for new in (stations[2:].cat.remove_unused_categories(), pl.DataFrame({"station": [512, 7]})):
        assert_array_equal(jk.evaluate(f, new), jk.evaluate(f, [1, 0]))


def test_nullable_columns_are_booleans_and_numbers():
    kept, gaps = AREA > 100, np.where(AREA > 100, NOISE, None).tolist()
    expected = jk.log_marginal_likelihood(SMOOTH, np.c_[AREA, AGE], NOISE, where=kept)
    for X, y, where in [
        (
            pd.DataFrame(HOUSES, dtype="Float64"),
            pd.Series(gaps, dtype="Float64"),
            pd.Series(kept, dtype="boolean"),
        ),
        (pd.DataFrame(HOUSES), pd.array(gaps, "Float64"), pd.array(kept, "bool[pyarrow]")),
        (pl.DataFrame(HOUSES), pl.Series(gaps), pl.Series(kept)),
    ]:
        assert_allclose(jk.log_marginal_likelihood(SMOOTH, X, y, where=where), expected)
    with pytest.raises(ValueError, match="at row 11, but must be True or False"):
        jk.condition(SMOOTH, X, NOISE, where=pd.Series([True] * 11 + [None], dtype="boolean"))


@pytest.mark.parametrize(
    "gp",
    [
        jk.GP(jk.RBF()),
        jk.GP(2.0 * jk.Columns(jk.Linear(), ["fuel"]) + jk.Constant()),
        jk.GP(jk.Categorical(3), jk.LinearMean(1.0)),
    ],
)
def test_codes_with_no_order_are_never_read_as_numbers(frame, gp):
    with pytest.raises(ValueError, match="'fuel'.*kernel_for"):
        jk.condition(gp, frame({"fuel": FUEL}), NOISE)


@pytest.mark.parametrize(
    ("cells", "cell"),
    [
        (["1200", "#DIV/0!", "950.5"], "'#DIV/0!' at row 1"),
        (["1200", "950", "about 1300"], "'about 1300' at row 2"),
        (["0", "0", "0", "0", "1", "n/a", "?"], r"'\?' at row 6"),
        (["1200 USD", "950 USD"], "'1200 USD' at row 0"),
        (["$1,200", "$950"], r"'\$1,200' at row 0"),
        (["12kg", "9.5kg"], "'12kg' at row 0"),
        (["1.234,5", "950,0"], "'1.234,5' at row 0"),
        (["5 Jan 2024", "Feb 3, 2024"], "'5 Jan 2024' at row 0"),
    ],
)
def test_numbers_that_were_not_parsed_are_refused_with_the_cell(frame, cells, cell):
    with pytest.raises(ValueError, match=f"{cell}, column 'price'"):
        centres(frame({"price": cells}))


def test_a_bad_cell_among_numbers_is_named_in_later_frames_and_in_y(frame):
    cells = [*map(str, AGE[:11]), "#DIV/0!"]
    for new in (
        frame(HOUSES | {"age": cells}),
        pd.DataFrame(HOUSES | {"age": [*AGE[:11], "#DIV/0!"]}),
    ):
        with pytest.raises(ValueError, match="'#DIV/0!' at row 11, column 'age'"):
            means(SMOOTH, frame(HOUSES), new=new)
    with pytest.raises(ValueError, match="nan at row 11, column 'age'"):
        means(SMOOTH, frame(HOUSES | {"age": [*AGE[:11], np.nan]}))
    with pytest.raises(ValueError, match="y has '#DIV/0!' at row 11"):
        means(SMOOTH, frame(HOUSES), frame({"y": cells})["y"])


@pytest.mark.parametrize("cells", [["S1", "S2", "S3"], ["1st", "2nd", "3rd"], ["April", "May"]])
def test_labels_may_hold_digits_and_months(frame, cells):
    assert_array_equal(centres(frame({"site": cells})), range(len(cells)))


def test_a_label_that_is_spelled_twice_is_refused_unless_declared(frame):
    sides, labels = {"side": ["east", "west", "West "]}, r"\['West ', 'east', 'west'\]"
    with pytest.raises(ValueError, match=f"{labels} in column 'side'.*case or spaces"):
        centres(frame(sides), jk.Categorical(2))
    enum = pl.Enum(sorted(sides["side"]))
    for declared in (pd.DataFrame(sides, dtype="category"), pl.DataFrame(sides, {"side": enum})):
        assert_array_equal(centres(declared), [1, 2, 0])
        with pytest.raises(ValueError, match=f"'side' has 3 categories, {labels}"):
            centres(declared, jk.Categorical(2))


def test_dates_with_a_zone_and_without_do_not_mix(tmp_path):
    naive = pd.Series(DAYS)
    zoned = naive.dt.tz_localize("America/Chicago")
    in_polars = pl.Series(DAYS).dt.replace_time_zone("America/Chicago")
    for own, other in [
        (zoned, naive),
        (naive, in_polars),
        (in_polars, list(naive)),
        (naive, list(zoned)),
    ]:
        f = reloaded(jk.KernelFunction(jk.RBF(), own, NOISE), tmp_path, None)
        with pytest.raises(ValueError, match="time zone America/Chicago"):
            jk.evaluate(f, other)
    f = jk.KernelFunction(jk.RBF(), in_polars, NOISE)
    assert_array_equal(jk.evaluate(f, zoned.dt.tz_convert("Asia/Tokyo")), jk.evaluate(f, in_polars))


def test_times_of_day_are_days_and_dates_that_would_merge_are_refused(frame):
    assert_allclose(centres(frame({"at": [dt.time(6), dt.time(18)]}), jk.RBF()), [0.25, 0.75])
    steps = np.arange(0, 120, 10).astype("m8[ns]")
    with pytest.raises(ValueError, match="too close.*'at'"):
        centres(frame({"at": DAYS[0] + steps}), jk.RBF())
    assert_allclose(centres(frame({"at": steps}), jk.RBF()) * 86400e9, np.arange(0, 120, 10))


@pytest.mark.parametrize("names", [("latitude", "longitude"), ("pickup_lat", "pickupLng")])
def test_a_latitude_is_never_taken_for_a_longitude(frame, names):
    sites = frame({names[0]: [60.0, 60.0], names[1]: [10.0, 12.0]})
    kernel = jk.Geographic(jk.Matern12(1000.0))
    with pytest.raises(ValueError, match="longitude and then a latitude"):
        jk.gram(kernel, sites)
    chord = 2 * 6371 * np.cos(np.radians(60)) * np.sin(np.radians(1))
    assert_allclose(-1000 * np.log(jk.gram(jk.Columns(kernel, names[::-1]), sites)[0, 1]), chord)


def test_groups_in_another_order_do_not_take_each_others_noise():
    values, slopes = observe.values([0.0]), observe.derivatives([1.0])
    X, swapped = observe.stack(values, slopes), observe.stack(slopes, values)
    posterior = jk.condition(jk.GP(jk.RBF(), noise_variance=[0.1, 5.0]), X, [1.0, 2.0])
    noisy, latent = (jk.predict(posterior, X, noisy=noisy).variance for noisy in (True, False))
    assert_allclose(noisy - latent, [0.1, 5])
    assert_allclose(jk.predict(posterior, swapped).variance, latent[::-1])
    for call in (
        lambda: jk.predict(posterior, swapped, noisy=True),
        lambda: jk.update(posterior, swapped, [1.0, 2.0]),
        lambda: jk.condition(posterior.model, swapped, [1.0, 2.0]),
    ):
        with pytest.raises(ValueError, match="Stack them in that order"):
            call()


def test_observations_of_frames_are_read_by_name(frame):
    X, swapped = frame(HOUSES), frame({"age": AGE, "area": AREA})
    f = jk.condition(LINEAR, X, PRICE).mean_function
    rows = observe.stack(observe.derivatives(swapped, "area"), X, observe.derivatives(swapped, 0))
    assert_allclose(jk.evaluate(f, rows), np.r_[[3] * 12, PRICE, [-2] * 12], rtol=1e-5)


def test_a_column_that_no_part_reads_may_hold_anything(frame):
    table, expected = frame(TABLE), means(SMOOTH, np.c_[AREA, AGE])
    for keys in (["area", "age"], [4, 5]):
        gp = jk.GP(jk.Columns(SMOOTH.kernel, keys), noise_variance=0.1)
        assert_allclose(means(gp, table, table["y"], frame(HOUSES)), expected)
    with pytest.raises(ValueError, match="'Area', but the columns are"):
        jk.gram(jk.Columns(jk.RBF(), "Area"), table)
    with pytest.raises(ValueError, match="these inputs have no names"):
        jk.gram(jk.Columns(jk.RBF(), "area"), AREA)


def test_inducing_points_are_read_by_name_and_take_the_codes_of_the_data(frame):
    def model(numbers, labels, points):
        kernel = jk.Columns(jk.RBF(60.0), [numbers]) * jk.Columns(jk.Categorical(3), [labels])
        return jk.GP(kernel, inference=jk.Sparse(points))

    points = frame({"area": [60.0, 150.0], "note": [None, "a"], "fuel": ["wind", "hydro"]})
    table, plain = frame(TABLE), model(1, 0, [[2, 60.0], [1, 150.0]])
    gp = model("area", "fuel", points)
    assert_allclose(means(gp, table), means(plain, np.c_[CODES, AREA]))
    chosen = jk.select_inducing_points(gp.kernel, table, 2)
    expected = jk.select_inducing_points(plain.kernel, np.c_[CODES, AREA], 2)
    assert_array_equal(chosen["area"], expected[:, 1])


def basis(x):
    return jax.numpy.array([1, x[0], x[1] == 1, x[1] == 2])


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (jk.GP, NOISE),
        (lambda k, mean: jk.GP(k, mean, inference=jk.StateSpace()), NOISE),
        (lambda k, mean: jk.MultiOutputGP(k, 2, mean=mean), np.c_[NOISE, AGE]),
        (lambda k, mean: jk.LatentGP(k, jk.Poisson(), mean), AGE // 5),
    ],
    ids=["GP", "StateSpace", "MultiOutputGP", "LatentGP"],
)
def test_a_named_trend_is_an_intercept_and_its_columns(model, y):
    named = model(jk.Columns(jk.Matern32(3.0), ["day"]), jk.Trend(["area", "fuel"]))
    plain = model(jk.Columns(jk.Matern32(3.0), [2]), jk.Trend(basis))
    X = np.c_[AREA, CODES, np.arange(12)]
    found, expected = jk.condition(named, pd.DataFrame(TABLE), y), jk.condition(plain, X, y)
    assert_allclose(found.trend.mean, expected.trend.mean, rtol=1e-6)
    values = jk.evaluate(found.mean_function, pl.DataFrame(TABLE))
    assert_allclose(values, jk.evaluate(expected.mean_function, X), rtol=1e-6)


def test_a_summary_names_columns_and_terms_as_text():
    table = pd.DataFrame(TABLE).rename(columns={"age": "<age>"})
    gp = jk.GP(jk.Columns(SMOOTH.kernel, ["area", "<age>"]), jk.Trend(["fuel"]))
    found = jk.summary(gp, table, table.y, frozen="kernel")
    for label in ("lengthscale[1] (<age>)", "trend[0] (intercept)", "trend[2] (fuel: wind)"):
        assert label in repr(found)
    assert "(&lt;age&gt;)" in found._repr_html_()
    with pytest.raises(ValueError, match="term 'fuel: wind' is zero"):
        jk.condition(gp, table, table.y, where=table.fuel != "wind")


def test_the_kernel_for_a_table_is_matern_times_categorical_in_any_units(frame):
    X = frame({"fuel": FUEL, "area": AREA, "day": DAYS})
    scaled = np.c_[AREA / AREA.std(), np.arange(12) / np.arange(12).std()] / np.sqrt(3)
    expected = jk.gram(jk.Matern52(), scaled) * np.exp((CODES[:, None] != CODES) / -3)
    assert_allclose(jk.gram(kernel := jk.kernel_for(X), frame(TABLE)), expected)
    assert "'area':" in repr(kernel) and "'fuel': 3" in repr(kernel)
    assert "float64" not in repr(jk.kernel_for(RNG.normal(size=(5, 13))))


def test_a_model_that_names_its_columns_is_drawn_from_a_table():
    gp, table = jk.GP(jk.Columns(jk.RBF(60.0), ["area"])), pd.DataFrame(TABLE)
    for source in (gp, jk.condition(gp, table, table.y)):
        ax = plot.band(source, table, data=(table, table.y), ax=Figure().subplots())
        assert ax.get_xlabel() == "area"
        assert_array_equal(ax.lines[0].get_xydata(), np.c_[AREA, NOISE])
    ax = plot.variogram(table, table.y, gp, cutoff=100, ax=Figure().subplots())
    plain = plot.variogram(AREA, NOISE, jk.GP(gp.kernel.kernel), cutoff=100, ax=Figure().subplots())
    assert_allclose(ax.lines[1].get_xydata(), plain.lines[1].get_xydata())


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_parameter_on_a_bound_has_no_standard_error_and_is_held_for_the_others(wrap):
    gp = jk.GP(jk.Constant(0.5), jk.ConstantMean())
    options = {"frozen": "kernel", "bounds": {"noise_variance": (3, 9)}}
    fitted = jk.fit(gp, AREA, NOISE, **options).model
    found = wrap(lambda model: jk.summary(model, AREA, NOISE, **options))(fitted)
    assert fitted.noise_variance == 3 and np.isnan(found.standard_errors.noise_variance)
    assert_allclose(found.standard_errors.mean.value, np.sqrt(0.5 + 3 / 12), rtol=1e-6)
    assert "on a bound" in repr(found) and "no free optimum" not in repr(found)

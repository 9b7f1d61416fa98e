"""Frames, dates and text give what their numbers give, and results remember how."""

import datetime as dt

import hypothesis
import jax
import matplotlib.dates
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests.conformance.checks import reloaded

TRAIN = {"dose": [0.5, 0.7, 0.9, 0.1], "site": ["b", "c", "a", "b"]}
CODED, Y = np.array([[0.5, 1], [0.7, 2], [0.9, 0], [0.1, 1]]), [1, 0, 0, 1]
NEW, NEW_CODED = {"dose": [0.3, 0.6], "site": ["c", "b"]}, np.array([[0.3, 2], [0.6, 1]])
KERNEL = jk.Columns(jk.RBF(), [0]) * jk.Columns(jk.Categorical(3), [1])
GP = jk.GP(KERNEL)
DICTIONARY = pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string()))
FRAMES = {
    "pandas": pd.DataFrame,
    "pandas, objects": lambda data: pd.DataFrame(data, dtype=object),
    "pandas, categories": lambda data: pd.DataFrame(data).astype({"site": "category"}),
    "pandas, arrow": lambda data: pd.DataFrame(data).astype({"site": DICTIONARY}),
    "arrow": pa.table,
    "polars": pl.DataFrame,
    "polars, categories": lambda data: pl.DataFrame(data).cast({"site": pl.Categorical}),
    "polars, enum": lambda data: pl.DataFrame(data).cast({"site": pl.Enum(["a", "b", "c"])}),
}


def posterior(X):
    return jk.condition(GP, X, Y)


CALLS = {
    "predict": lambda X, Z: jk.predict(posterior(X), Z).mean,
    "update": lambda X, Z: jk.predict(jk.update(posterior(X), Z, [3, 4]), Z).mean,
    "mean_function": lambda X, Z: jk.evaluate(posterior(X).mean_function, Z),
    "fit": lambda X, Z: jk.fit(GP, X, Y, frozen="kernel").model.noise_variance,
    "gram": lambda X, Z: jk.gram(KERNEL, X, Z),
    "KernelFunction": lambda X, Z: jk.evaluate(jk.KernelFunction(KERNEL, X, Y), Z),
    "kernel_ridge": lambda X, Z: jk.evaluate(jk.kernel_ridge(KERNEL, X, Y, 0.1), Z),
    "interpolate": lambda X, Z: jk.evaluate(jk.interpolate(KERNEL, X, Y), Z),
    "erm": lambda X, Z: jk.evaluate(jk.erm(KERNEL, X, Y, lambda a, b: (a - b) ** 2, 1).value, Z),
    "quantiles": lambda X, Z: jk.evaluate(jk.quantile_regression(KERNEL, X, Y, 0.5, 1).value, Z),
    "draws": lambda X, Z: jk.sample(jax.random.key(0), posterior(X), Z, 2),
    "svm": lambda X, Z: jk.evaluate(jk.svm(KERNEL, X, Y).value, Z),
    "kernel_pca": lambda X, Z: jk.evaluate(jk.kernel_pca(KERNEL, X, 1), Z),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_new_frame_is_read_by_name_and_gets_the_codes_of_the_training_frame(name):
    expected = CALLS[name](CODED, NEW_CODED)
    for frame in FRAMES.values():
        new = frame({"id": ["x", None]} | dict(reversed(NEW.items())))
        assert_array_equal(CALLS[name](frame(TRAIN), new), expected)


def test_points_lists_and_codes_stand_for_a_frames_rows():
    f = posterior(pd.DataFrame(TRAIN)).mean_function
    found = [f([0.3, "c"]), f(pd.DataFrame(NEW).iloc[0]), jk.evaluate(f, [[0.3, "c"]])[0]]
    assert_allclose(found, f(NEW_CODED[0]))


def test_ordered_categories_are_numbers_in_their_order():
    declared = pd.Categorical(["low", "high"], ["low", "middle", "high"], ordered=True)
    assert_array_equal(jk.KernelFunction(jk.RBF(), pd.Series(declared)).centers[:, 0], [0, 2])


def test_categories_survive_saving(tmp_path):
    found = reloaded(posterior(pd.DataFrame(TRAIN)), tmp_path, None)
    assert_array_equal(
        jk.predict(found, pl.DataFrame(NEW)).mean, CALLS["predict"](CODED, NEW_CODED)
    )


def test_what_is_remembered_passes_through_jit_and_never_to_another_result():
    first, second = (posterior(pd.DataFrame(TRAIN | {"site": list(s)})) for s in ("bcab", "cdbc"))
    same, frame = jax.jit(lambda result: result), pd.DataFrame(NEW)
    made = jax.jit(lambda gp: jk.condition(gp, pd.DataFrame(TRAIN), Y))(GP)
    for found, codes in [(same(first), [2, 1]), (made, [2, 1]), (same(second), [1, 0])]:
        expected = jk.predict(posterior(CODED), np.c_[NEW["dose"], codes]).mean
        assert_allclose(jk.predict(found, frame).mean, expected)
    with pytest.raises(TypeError, match="structure"):
        jax.lax.cond(True, lambda: first, lambda: second)


def test_neither_plain_arrays_nor_a_count_of_rows_change_a_structure():
    structure = jax.tree.structure
    assert structure(jk.fit(GP, CODED, Y, frozen="kernel").model) == structure(GP)
    fewer = jk.condition(GP, CODED, Y, where=np.arange(4) > 0)
    assert structure(fewer) == structure(posterior(CODED))


def days(X):
    return np.asarray(jk.KernelFunction(jk.RBF(), X).centers)


@hypothesis.given(st.datetimes(dt.datetime(1700, 1, 1), dt.datetime(2200, 1, 1)))
def test_any_form_of_a_date_is_matplotlibs_number(moment):
    moment = moment.replace(microsecond=0)
    index = pd.DatetimeIndex([moment])
    zoned = index.tz_localize("UTC").tz_convert(dt.timezone(dt.timedelta(hours=-7)))
    forms = [[moment], index, index.as_unit("ns"), index.to_series(), zoned, list(zoned)]
    forms += [zoned.to_frame(), np.array([moment], "M8[s]"), [np.datetime64(moment, "ns")]]
    forms += [pl.Series([moment]).dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")]
    for form in forms:
        assert_allclose(days(form), matplotlib.dates.date2num(moment), rtol=1e-15)


def test_coarse_dates_and_dates_beside_numbers_are_days():
    february = dt.date(1970, 2, 1)
    for form in [
        [february],
        np.array(["1970-02"], "M8[M]"),
        pd.period_range("1970-02", "1970-02", freq="M"),
    ]:
        assert days(form) == 31
    data = {"day": [february], "x": [0.5], "age": [dt.timedelta(hours=36)]}
    for form in (pd.DataFrame(data), pl.DataFrame(data), [[value for (value,) in data.values()]]):
        assert_array_equal(days(form), [[31, 0.5, 1.5]])


def test_a_function_of_dates_takes_dates_as_points_and_limits():
    dates = pd.date_range("1970-01-02", periods=3)
    f, plain = (jk.KernelFunction(jk.RBF(), X, [1, 2, 3]) for X in (dates, [1, 2, 3]))
    assert f(dates[1]) == plain(2) and f.integral(*dates[:2]) == plain.integral(1, 2)
    totals = jk.evaluate(f, jk.observe.integrals(dates[0], dates[1:]))
    assert_allclose(totals, [plain.integral(1, 2), plain.integral(1, 3)])


def test_a_duration_is_a_lengthscale_in_days():
    assert_array_equal(jk.RBF([pd.Timedelta("12h"), 3]).lengthscale, [0.5, 3])
    assert jk.Matern32(np.timedelta64(2, "W")).lengthscale == 14
    with pytest.raises(ValueError, match="variance"):
        jk.RBF(variance=dt.timedelta(1))


def test_dates_that_float32_would_round_are_refused():
    f = jk.KernelFunction(jk.RBF(), pd.to_datetime(["2020-01-02"]), [1.0])
    f = jax.tree.map(np.float32, f)
    with jax.enable_x64(False):
        assert days(pd.date_range("2020", periods=2, freq="h"))[1] == 18262 + 1 / 24
        assert jk.evaluate(f, pd.date_range("2020", periods=2))[1] == 1
        with pytest.raises(ValueError, match="float32"):
            jk.evaluate(f, pd.date_range("2020", periods=200, freq="s"))


def new(**columns):
    return jk.predict(posterior(pd.DataFrame(TRAIN)), pd.DataFrame(NEW | columns))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: new(site=["c", "z"]), "'z' at row 1, column 'site'"),
        (lambda: new(site=["c", None]), "missing label at row 1, column 'site'"),
        (lambda: new(site=[1, 0]), "numbers in column 'site'.*held categories"),
        (
            lambda: new(dose=pd.date_range("2020", periods=2)),
            "dates in column 'dose'.*held numbers",
        ),
        (
            lambda: jk.predict(posterior(CODED), pd.DataFrame(NEW)),
            "text, such as 'c' at row 0, column 'site'",
        ),
        (lambda: days(pd.to_datetime(["2020", None])), "NaT at row 1"),
        (lambda: days(pd.to_datetime(["2020", None], utc=True)), "NaT at row 1"),
        (lambda: days(pl.Series([dt.date(2020, 1, 1), None])), "NaT at row 1"),
        (lambda: days(pd.Series(["2020-01-01", "2020-01-02"])), "Parse it"),
        (lambda: jk.gram(jk.Spectrum(), pd.Series(["some", "text"])), "encode_strings"),
        (
            lambda: jk.condition(jk.GP(KERNEL, inference=jk.Sparse(pd.DataFrame(NEW))), CODED, Y),
            "both as frames",
        ),
        (lambda: jk.condition(jk.GP(jk.RBF()), [0], pd.to_datetime(["2020"])), "y holds dates"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()

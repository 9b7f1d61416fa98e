"""`given=` follows its rows through every verb."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxkern as jk
from jaxkern.fitting import batches

rng = np.random.default_rng(0)
X, QUERIES = np.sort(rng.uniform(0, 6, 12)), np.array([-0.5, 2.2, 4.0])
OFFSET, WEIGHT = np.cos(3 * X), np.array([1, 2, 0, 3, 1, 1, 2, 1, 0, 1, 4, 1])
COUNTS, REALS = rng.poisson(np.exp(1 + np.sin(X))), np.sin(X) + 0.3 * rng.normal(size=12)
SPREAD, KEPT = rng.uniform(0.2, 0.8, 12), np.arange(12) % 4 != 0
KERNEL, POINTS = jk.Matern32(1.5, 0.8), np.linspace(0, 6, 5)
lml = jk.log_marginal_likelihood


class Measured(jk.Likelihood):
    """Normal noise whose mean may be left out. Its keys have the names of other arguments."""

    def log_density(self, y, f, std, mean=0.0):
        return jax.scipy.stats.norm.logpdf(y, f + mean, std)

    def _allows(self, y, std):
        return std > 0

    def _guess(self, y):
        return y

    def _conditional_moments(self, f, std, mean=0.0):
        return f + mean, std**2

    def _cdf(self, y, f, std, mean=0.0):
        return jax.scipy.stats.norm.cdf(y, f + mean, std)


def counts(inference, mean=jk.ZeroMean()):
    return jk.LatentGP(KERNEL, jk.Poisson(), mean, inference=inference), COUNTS


MODELS = {
    "GP": (jk.GP(KERNEL, jk.Trend(), 0.1), REALS),
    "Sparse": (jk.GP(KERNEL, noise_variance=0.1, inference=jk.Sparse(POINTS)), REALS),
    "outputs": (jk.MultiOutputGP(KERNEL, 2, noise_variance=0.1), np.c_[REALS, -X]),
    "Laplace": counts(jk.Laplace(), jk.Trend()),
    "sites": counts(jk.Variational()),
    "points": counts(jk.Variational(POINTS)),
}
each_model = pytest.mark.parametrize(("model", "y"), MODELS.values(), ids=MODELS)
MEASURED, KNOWN = jk.LatentGP(KERNEL, Measured()), jk.GP(KERNEL, noise_variance=0.0)


def assert_same(found, expected, rtol=1e-6):
    assert_allclose(found.mean, expected.mean, rtol=rtol, atol=1e-9)
    assert_allclose(found.variance, expected.variance, rtol=rtol)


@pytest.mark.slow
@each_model
def test_a_weight_is_so_many_copies_of_the_row(model, y):
    copies, given = np.repeat(np.arange(12), WEIGHT), {"weight": WEIGHT}
    assert_allclose(lml(model, X, y, given=given), lml(model, X[copies], y[copies]), rtol=1e-7)
    posteriors = jk.condition(model, X, y, given=given), jk.condition(model, X[copies], y[copies])
    assert_same(*(jk.predict(posterior, QUERIES) for posterior in posteriors))


@pytest.mark.parametrize(
    ("build", "y"),
    [
        (lambda mean: jk.GP(KERNEL, mean, 0.1), REALS),
        (lambda mean: jk.LatentGP(KERNEL, jk.Poisson(), mean, inference=jk.Laplace()), COUNTS),
    ],
    ids=["GP", "LatentGP"],
)
def test_an_offset_is_a_known_mean(build, y):
    plain, known, given = (
        build(jk.ZeroMean()),
        build(lambda x: jnp.cos(3 * x[0])),
        {"offset": OFFSET},
    )
    assert_allclose(lml(plain, X, y, given=given), lml(known, X, y), rtol=1e-9)
    found, expected = jk.leave_one_out(plain, X, y, given=given), jk.leave_one_out(known, X, y)
    assert_same(found, expected)
    assert_allclose(found.log_density(y), expected.log_density(y), rtol=1e-6)
    posterior, new = jk.condition(plain, X, y, given=given), {"offset": np.cos(3 * QUERIES)}
    found = jk.predict(posterior, QUERIES, noisy=True, given=new)
    expected = jk.predict(jk.condition(known, X, y), QUERIES, noisy=True)
    assert_same(found, expected)
    assert_allclose(found.interval(), expected.interval(), rtol=1e-6)


def test_each_latent_function_has_its_own_offset():
    model, offset = jk.LatentGP(KERNEL, jk.Heteroscedastic()), np.c_[OFFSET, 0 * X]
    found = lml(model, X, REALS + OFFSET, given={"offset": offset})
    assert_allclose(found, lml(model, X, REALS, given={"offset": 0}), rtol=1e-7)
    with pytest.raises(ValueError, match=r"shape \(12, 2\)"):
        lml(model, X, REALS, given={"offset": OFFSET})


def test_a_weighted_row_is_left_out_whole():
    model, given = MODELS["GP"][0], {"weight": WEIGHT}
    found = jk.leave_one_out(model, X, REALS, given=given)
    for row in (2, 3):
        posterior = jk.condition(model, X, REALS, where=np.arange(12) != row, given=given)
        expected = jk.predict(posterior, X, noisy=True)
        assert_allclose(found.log_density(REALS)[row], expected.log_density(REALS)[row])


def test_further_rows_bring_their_own_data():
    gp, given = jk.GP(KERNEL, noise_variance=0.1), {"offset": OFFSET, "weight": WEIGHT}
    first, rest = ({key: a[rows] for key, a in given.items()} for rows in np.s_[:7, 7:])
    found = jk.update(jk.condition(gp, X[:7], REALS[:7], given=first), X[7:], REALS[7:], given=rest)
    expected = jk.condition(gp, X.repeat(WEIGHT), (REALS - OFFSET).repeat(WEIGHT))
    assert_same(jk.predict(found, QUERIES), jk.predict(expected, QUERIES))


@pytest.mark.slow
def test_a_fit_and_its_standard_errors_count_each_row_by_its_weight():
    gp, held = jk.GP(KERNEL), {"frozen": "kernel"}
    rows, given = (X.repeat(WEIGHT), (REALS - OFFSET).repeat(WEIGHT)), {"weight": WEIGHT}
    given |= {"offset": OFFSET}
    found = jk.summary(
        jk.fit(gp, X, REALS, given=given, **held).model, X, REALS, given=given, **held
    )
    expected = jk.summary(jk.fit(gp, *rows, **held).model, *rows, **held)
    for name in ("estimates", "standard_errors"):
        assert_allclose(*(getattr(s, name).noise_variance for s in (found, expected)), rtol=1e-3)


def test_a_users_hooks_get_the_keys_that_they_name():
    given, noise = {"std": SPREAD, "mean": 0.4}, {"y_variance": SPREAD**2}
    y = REALS + 0.4
    assert_allclose(lml(MEASURED, X, y, given=given), lml(KNOWN, X, REALS, **noise), rtol=1e-7)
    found = jk.leave_one_out(MEASURED, X, y, given=given)
    plain = jk.leave_one_out(KNOWN, X, REALS, **noise)
    expected = stats.norm(plain.mean + 0.4, plain.std)
    assert_allclose([found.mean, found.std], [expected.mean(), expected.std()], rtol=1e-6)
    assert_allclose(found.log_density(y), expected.logpdf(y), atol=1e-6)
    assert_allclose(found.interval(0.9), expected.interval(0.9), atol=1e-6)


def test_a_hook_that_reads_a_key_sees_its_globals_afresh():
    factor = np.array([1.0])

    class Scaled(jk.Likelihood):
        def log_density(self, y, f, std=1.0, kind="plain"):
            return jax.scipy.stats.norm.logpdf(y, f, std * {"plain": jnp.sum(factor)}[kind])

    model = jk.LatentGP(KERNEL, Scaled(), inference=jk.Laplace())
    for factor[0] in (1.0, 2.0):
        expected = lml(KNOWN, X, REALS, y_variance=(factor * SPREAD) ** 2)
        assert_allclose(lml(model, X, REALS, given={"std": SPREAD}), expected, rtol=1e-7)


@for_all(st.lists(st.booleans(), min_size=12, max_size=12).filter(any))
def test_rows_that_are_left_out_may_lack_their_data(kept):
    kept = np.array(kept)
    y, std, offset, weight = (np.where(kept, a, np.nan) for a in (REALS, SPREAD, OFFSET, 1))
    given = {"std": std, "offset": offset, "weight": weight}
    C = np.asarray(jk.gram(KERNEL, X)) + np.diag(SPREAD**2)
    expected = stats.multivariate_normal(OFFSET[kept], C[kept][:, kept]).logpdf(y[kept])
    assert_allclose(lml(MEASURED, X, y, where=kept, given=given), expected, rtol=1e-6)
    noise = given.pop("std") ** 2
    assert_allclose(lml(KNOWN, X, y, y_variance=noise, where=kept, given=given), expected)


def test_a_gap_is_predicted_with_its_own_data_if_it_has_them():
    std = np.where(np.arange(12) == 4, np.nan, SPREAD)
    found = jk.leave_one_out(MEASURED, X, REALS, where=KEPT, given={"std": std})
    expected = jk.leave_one_out(KNOWN, X, REALS, where=KEPT, y_variance=SPREAD**2)
    assert_allclose(found.variance, expected.variance + 0 * std, rtol=1e-6)


def test_data_as_users_hold_them_give_the_same():
    model, table = MODELS["sites"][0], {"weight": WEIGHT.tolist()}
    expected = lml(model, X, COUNTS, given={"weight": WEIGHT})
    nullable = pd.DataFrame(table, dtype="Int64")
    for given in (
        table,
        nullable,
        dict(nullable),
        pl.DataFrame(table),
        {"weight": WEIGHT[:, None]},
    ):
        assert lml(model, X, COUNTS, given=given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "lacks the key 'std'"),
        ({"std": 1, "trials": 3}, "key 'trials', but Measured reads only"),
        ({"std": SPREAD[:5]}, r"shape \(5,\)"),
        ({"std": np.where(X[7] == X, np.nan, 1)}, r"given\['std'\] has nan at row 7"),
        ({"std": [1] * 11 + [None]}, "nan at row 11"),
        ({"std": ["wide"] * 12}, "holds text"),
        ({"std": 1 - np.eye(12)[3]}, "y has .* at row 3"),
        ({"std": 1, "weight": -np.eye(12)[5]}, r"\['weight'\] has -1.0 at row 5"),
        ({"std": 1, "weight": 0}, "every row without weight"),
        ({"std": pd.Series(SPREAD)[::-1]}, "another order"),
        (SPREAD, "must be a dict"),
    ],
)
def test_bad_keys_and_values_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        jk.condition(MEASURED, X, pd.Series(REALS), given=given)


def test_new_rows_need_their_keys_and_only_observations_take_them():
    with pytest.raises(ValueError, match="'std', which Measured needs for each new row"):
        jk.predict(MEASURED, QUERIES, noisy=True)
    with pytest.raises(ValueError, match="needs noisy=True"):
        jk.predict(MEASURED, QUERIES, given={"std": 1})
    with pytest.raises(ValueError, match="GP reads only .* use a LatentGP"):
        lml(KNOWN, X, REALS, given={"exposure": 1})


@pytest.mark.release
@pytest.mark.parametrize("name", ["GP", "Laplace", "sites", "points"])
def test_traced_data_have_derivatives_and_bad_ones_are_impossible(name):
    (model, y), h = MODELS[name], 1e-5
    if name != "GP":
        model = jk.LatentGP(KERNEL, jk.Poisson(), inference=model.inference, throw=False)

    def value(t):
        weight = jnp.where(np.arange(12) == 3, t, WEIGHT)
        return lml(model, X, y, given={"offset": t * OFFSET, "weight": weight})

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(jnp.array([1, 1 + h, 1 - h, -1]))
    assert_allclose(slopes[0], (values[1] - values[2]) / (2 * h), rtol=1e-5)
    assert values[3] == -np.inf


def test_a_saved_prediction_keeps_its_rows_data(tmp_path):
    model = MODELS["sites"][0]
    prediction = jk.predict(model, X, noisy=True, given={"offset": OFFSET})
    jk.save(tmp_path / "prediction.jk", prediction)
    assert_array_equal(jk.load(tmp_path / "prediction.jk").interval(), prediction.interval())
    assert_allclose(prediction.mean, np.exp(OFFSET + 0.4))
    assert_array_equal(prediction.latent.mean, 0)


def test_an_objective_gets_what_is_given():
    def objective(level, X, y, given):
        return -jnp.sum(given["trust"] * (y - level) ** 2)

    found = jk.fit(jnp.zeros(()), X, REALS, given={"trust": WEIGHT}, objective=objective).model
    assert_allclose(found, np.average(REALS, weights=WEIGHT), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Sparse", "points"])
def test_batches_take_their_own_rows_data(name, monkeypatch):
    (model, y), given = MODELS[name], {"offset": np.where(KEPT, OFFSET, np.nan), "weight": WEIGHT}
    options = {"optimizer": optax.sgd(0.0), "steps": 200, "key": jax.random.key(0)}
    expected = lml(model, X, y, where=KEPT, given=given)
    for chunk in (2**16, 4):  # the second leaves the arrays where they are
        monkeypatch.setattr(batches, "_CHUNK", chunk)
        result = jk.fit(model, X, y, where=KEPT, given=given, batch_size=12, **options)
        assert_allclose(-result.losses[-1], expected, rtol=1e-4)

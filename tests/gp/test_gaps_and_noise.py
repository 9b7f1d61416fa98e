"""`where=` is the same as dropping rows, and a noise function the same as known noise."""

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxkern as jk
from tests.conformance.checks import joined, reloaded
from tests.problems import assert_trees_close, compilations, sine

X, Y = sine()
KEPT = np.arange(40) % 3 > 0
GAPPY = np.where(KEPT, Y, np.nan)
each_method = pytest.mark.parametrize(
    "method",
    [
        jk.Exact(),
        pytest.param(jk.Iterative(tol=1e-9, variance_tol=1e-8), marks=pytest.mark.slow),
        pytest.param(jk.Sparse(X[::4]), marks=pytest.mark.slow),
        pytest.param(jk.StateSpace(), marks=pytest.mark.slow),
    ],
    ids=lambda method: type(method).__name__,
)


def model(method=jk.Exact(), noise=0.1):
    return jk.GP(jk.Matern32(0.3, 2), jk.ConstantMean(0.3), noise, method)


def answers(gp, X, y, **options):
    value, slopes = jax.value_and_grad(jk.log_marginal_likelihood)(gp, X, y, **options)
    prediction = jk.predict(jk.condition(gp, X, y, **options), [0, 0.45])
    return joined(value, *jax.tree.leaves((slopes.kernel, slopes.mean, prediction)))


@each_method
def test_gaps_are_dropped_rows(method):
    found = answers(model(method), X, GAPPY, where=KEPT)
    assert_allclose(found, answers(model(method), X[KEPT], Y[KEPT]), rtol=1e-6)


@hypothesis.given(st.lists(st.booleans(), min_size=40, max_size=40).filter(any))
def test_any_mask_gives_the_likelihood_of_its_rows(mask):
    found = jk.log_marginal_likelihood(model(), X, pd.Series(Y).where(mask), where=mask)
    assert_allclose(found, jk.log_marginal_likelihood(model(), X[mask], Y[mask]))


def test_leave_one_out_predicts_a_gap_from_all_that_is_kept():
    found = jk.leave_one_out(model(), X, GAPPY, where=KEPT)
    gaps = jk.predict(jk.condition(model(), X[KEPT], Y[KEPT]), X[~KEPT], noisy=True)
    for rows, expected in [(~KEPT, gaps), (KEPT, jk.leave_one_out(model(), X[KEPT], Y[KEPT]))]:
        assert_trees_close(
            jax.tree.map(lambda leaf, rows=rows: np.asarray(leaf)[rows], found), expected
        )


def test_a_fit_with_gaps_is_the_fit_without_those_rows():
    found = jk.fit(model(), X, np.where(KEPT, Y, 1e30), where=KEPT).model
    assert_trees_close(found, jk.fit(model(), X[KEPT], Y[KEPT]).model, 1e-6)


@pytest.mark.slow
def test_ten_folds_compile_once():
    @jax.jit
    @jax.vmap
    def held_out(kept):
        fitted = jk.fit(model(), X, Y, where=kept).model
        return jk.predict(jk.condition(fitted, X, Y, where=kept), X).mean

    folds = np.arange(40) % 10 != np.arange(10)[:, None]
    with compilations() as seen:
        found = held_out(folds)
    assert len(seen) <= 1
    rows = X[folds[3]], Y[folds[3]]
    expected = jk.predict(jk.condition(jk.fit(model(), *rows).model, *rows), X).mean
    assert_allclose(found[3], expected, atol=1e-4)


def test_an_objective_gets_where_only_when_it_is_given():
    def squares(level, X, y, where=np.ones(40, bool)):
        return -jnp.sum((y - level) ** 2, where=where)

    assert_allclose(
        jk.fit(1.0, X, GAPPY, where=KEPT, objective=squares).model, Y[KEPT].mean(), 1e-4
    )


class Rising(eqx.Module):
    level: jax.Array = jk.positive(units="y2")
    rate: jax.Array

    def __call__(self, x):
        return self.level * jnp.exp(self.rate * x[0])


@each_method
def test_a_noise_function_is_known_noise(method):
    expected = answers(model(method, 0), X, Y, y_variance=0.1 * np.exp(2 * X))
    assert_allclose(answers(model(method, Rising(0.1, 2.0)), X, Y), expected, rtol=1e-9)


@pytest.mark.slow
def test_a_noise_function_is_trained_saved_and_predicted(tmp_path):
    x = np.linspace(0, 1, 250)
    y = np.sin(6 * x) + 0.05 * np.exp(1.5 * x) * np.random.default_rng(0).choice([-1, 1], 250)
    gp = jk.fit(model(noise=Rising(1.0, 0.0)), x, y).model
    assert_allclose([gp.noise_variance.level, gp.noise_variance.rate], [0.0025, 3], rtol=0.25)
    posterior = reloaded(jk.condition(gp, x, y), tmp_path, gp)
    noisy, clean = (jk.predict(posterior, [1], noisy=noisy).variance for noisy in (True, False))
    assert_allclose(noisy - clean, gp.noise_variance(np.ones(1)))


def test_known_noise_of_new_rows_is_added():
    found = jk.predict(model(), [0, 1], noisy=True, y_variance=[1, 2], full_covariance=True)
    assert_allclose([found.variance, np.diag(found.covariance)], [[3.1, 4.1]] * 2)


@pytest.mark.slow
def test_intervals_with_known_noise_cover_mcycle(dataset):
    data = dataset("mcycle")
    known = np.select([data.times < 14, data.times < 42], [2.0, 28.0], 12.0) ** 2
    gp = jk.fit(
        jk.GP(jk.Matern52(), jk.ConstantMean(), 0), data.times, data.accel, y_variance=known
    ).model
    posterior = jk.condition(gp, data.times, data.accel, y_variance=known)
    lower, upper = jk.predict(posterior, data.times, noisy=True, y_variance=known).interval()
    assert 0.9 < data.accel.between(np.asarray(lower), np.asarray(upper)).mean() < 0.99


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.condition(model(), X, GAPPY), "nan at row 0.*where="),
        (lambda: jk.condition(model(), X, GAPPY, where=~KEPT), "nan at row 0"),
        (lambda: jk.condition(model(), X, Y, where=KEPT[1:]), r"\(39,\).*\(40,\)"),
        (lambda: jk.condition(model(), X, Y, where=1 * KEPT), "booleans"),
        (lambda: jk.condition(model(), X, Y, where=X < 0), "at least one row"),
        (lambda: jk.condition(model(noise=lambda x: x[0] - 0.5), X, Y), "noise_variance.*row 0"),
        (lambda: jk.predict(model(), X, y_variance=1), "noisy=True"),
    ],
)
def test_bad_gaps_and_noise_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()

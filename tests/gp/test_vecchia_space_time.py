"""`Vecchia` under sums and products over different columns, and on large data."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import jaxkern as jk
from benchmarks import kriging
from jaxkern.inference.vecchia import neighbours, scales, selection

rng = np.random.default_rng(0)
PLACES = rng.uniform(0, 600, (14, 2))
ALL = np.c_[np.repeat(PLACES, 40, axis=0), np.tile(np.arange(40), 14)]
X, NEW = ALL[:480], ALL[480:]
WEATHER = jk.Columns(jk.Matern12(400.0, 0.25), [0, 1]) * jk.Columns(jk.Matern12(3.0), [2])
KERNEL, NOISE = WEATHER + jk.Columns(jk.Matern12(30.0, 0.05), [0, 1]), 0.02


def covariance(A, B):
    apart, later = cdist(A[:, :2], B[:, :2]), cdist(A[:, 2:], B[:, 2:])
    return 0.25 * np.exp(-apart / 400 - later / 3) + 0.05 * np.exp(-apart / 30)


C = covariance(X, X) + NOISE * np.eye(len(X))
Y = np.linalg.cholesky(C) @ rng.normal(size=len(X))


def assert_near(found, expected):
    assert np.sqrt(np.mean((found.mean - expected.mean) ** 2 / expected.variance)) < 0.25
    assert np.median(found.variance / expected.variance) == pytest.approx(1, abs=0.15)


def test_each_parts_columns_get_a_search_of_their_own():
    assert scales.stretches_of(jk.Matern12() + jk.RBF(), X) == ((1, 1, 1),)
    assert scales.stretches_of(KERNEL, X) == ((1, 1, 1), (16, 16, 1), (1, 1, 16))
    nested = jk.Columns(WEATHER, [3, 1, 0])
    assert scales.stretches_of(nested, np.ones((2, 4))) == ((1, 1, 1), (16, 16, 1), (1, 1, 16))
    groups = jk.Grouped(jk.Columns(jk.RBF(), [1]), 0)
    assert scales.stretches_of(groups, X) == ((1, 1), (1, 16), (16, 1))


@given(st.integers(0, 100), st.integers(2, 4), st.integers(1, 12))
def test_searches_take_turns_and_repeat_no_site(seed, searches, count):
    tables = np.random.default_rng(seed).integers(-1, 15, (searches, 5, 20))
    found = neighbours.in_turn(lambda i, k: tables[i, :, :k], tuple(range(searches)), count)
    for row, each in zip(
        found, tables.T[: -(-3 * count // (2 * searches))].swapaxes(0, 1), strict=True
    ):
        distinct = [site for site in dict.fromkeys(each.ravel()) if site >= 0]
        assert_array_equal(row, (distinct + [-1] * count)[:count])


def test_each_next_neighbour_is_the_one_that_lowers_the_variance_most():
    table = np.array([rng.permutation(len(X))[:21] for _ in range(3)])
    table[2, 3:-1] = -1
    arguments = KERNEL, X, np.full(len(X), NOISE), np.zeros((0, 4)), table
    found = jax.jit(selection.selected, static_argnums=5)(*arguments, 5)
    for family, (*candidates, row) in zip(found, table, strict=True):
        chosen, candidates = [], set(candidates) - {-1}

        def explained(new, chosen=chosen, row=row):
            given = [*chosen, new]
            return C[row, given] @ np.linalg.solve(C[given][:, given], C[row, given])

        while len(chosen) < min(5, len(candidates)):
            chosen.append(max(candidates - set(chosen), key=explained))
        assert_array_equal(family, chosen + [-1] * (5 - len(chosen)) + [row])


@pytest.mark.slow
def test_stations_with_levels_of_their_own_have_the_dense_answer():
    gp, exact = (jk.GP(KERNEL, jk.Trend(), NOISE, m) for m in (jk.Vecchia(15, rank=24), jk.Exact()))
    found, expected = (jk.log_marginal_likelihood(m, X, Y) for m in (gp, exact))
    assert found == pytest.approx(float(expected), abs=10 * len(X) / 2000)
    posterior = jk.condition(gp, X, Y)
    found = jk.predict(posterior, NEW, full_covariance=True)
    assert_near(found, jk.predict(jk.condition(exact, X, Y), NEW))
    assert_allclose(np.diag(found.covariance), found.variance)
    # A new station's days do not depend on which of them are asked for.
    alone = jk.predict(posterior, NEW[17:18])
    assert_allclose([alone.mean[0], alone.variance[0]], [found.mean[17], found.variance[17]])


@pytest.mark.release
@pytest.mark.parametrize("traced", [False, True])
def test_a_fit_in_space_and_time_ends_at_the_dense_optimum(traced):
    weather = jk.Columns(jk.Matern12(1.0), [0, 1]) * jk.Columns(jk.Matern12(1.0), [2])
    found = (jax.jit(jk.fit) if traced else jk.fit)(
        jk.GP(weather, inference=jk.Vecchia(rank=0)), X, Y
    )
    at_found = jk.GP(found.model.kernel, noise_variance=found.model.noise_variance)
    best = -jk.fit(jk.GP(weather), X, Y).losses[-1]
    assert found.converged and jk.log_marginal_likelihood(at_found, X, Y) > best - 1


@pytest.mark.release
@pytest.mark.heavy
def test_pm10_is_predicted_better_than_by_inverse_distance(dataset):
    dataset("pm10")
    found = kriging.our_pm10()
    assert found["gap"] <= 0.26 and found["station"] <= 0.387


@pytest.mark.release
@pytest.mark.heavy
def test_twenty_thousand_labels_give_their_function():
    found = kriging.our_labels(20_000)
    assert found["RMSE"] < 0.4 and found["coverage"] == pytest.approx(0.95, abs=0.02)


@pytest.mark.release
@pytest.mark.heavy
def test_a_hole_among_100_000_rows_is_predicted_as_from_a_dense_window():
    sites = rng.uniform(size=(100_300, 2))
    sites = sites[np.hypot(*(sites - 0.5).T) > 0.03]
    y = kriging.field(rng, sites) + 0.1 * rng.normal(size=len(sites))
    window, new = np.hypot(*(sites - 0.5).T) < 0.12, rng.uniform(0.47, 0.53, (200, 2))
    gp, exact = (
        jk.GP(jk.Matern32(0.05), noise_variance=0.01, inference=m)
        for m in (jk.Vecchia(), jk.Exact())
    )
    expected = jk.predict(jk.condition(exact, sites[window], y[window]), new)
    assert_near(jk.predict(jk.condition(gp, sites, y), new), expected)

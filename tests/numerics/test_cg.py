import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxkern.linalg.cholesky import cross_product, mirror, times_lower, times_upper
from jaxkern.linalg.krylov import conjugate_gradients, square_root_times, within
from jaxkern.runtime.tiles import from_tiles, to_tiles

N = 40
seeds = st.integers(0, 2**16)


def spectrum(seed, values):
    Q = np.linalg.qr(np.random.default_rng(seed).normal(size=(N, N)))[0]
    return (Q * values) @ Q.T


@jax.jit
def solve(C, p, B):
    return conjugate_gradients(lambda V: C @ V, lambda V: V / p[:, None], B, within(1e-9, B), 2000)


@jax.jit
def root(S, accuracy):
    return square_root_times(lambda V: S @ V, jnp.eye(N), accuracy, 1e-14, 3000)


@given(seeds, st.floats(-6, 6), st.floats(0, 5))
def test_cg_gives_the_solution_and_the_form_of_the_logarithm(seed, scale, decades):
    rng = np.random.default_rng(seed)
    C = spectrum(seed, np.logspace(scale, scale + decades, N))
    p, B = rng.uniform(0.5, 2, N), rng.normal(size=(N, 3))
    run = solve(C, p, B)
    values, vectors = np.linalg.eigh(C / np.sqrt(np.outer(p, p)))
    form = np.log(values) @ (vectors.T @ (B / np.sqrt(p)[:, None])) ** 2
    expected = np.linalg.solve(C, B)
    assert run.finished.all()
    np.testing.assert_allclose(run.solution, expected, atol=1e-7 * np.abs(expected).max())
    np.testing.assert_allclose(run.log_form, form, atol=1e-6)


def test_a_column_does_not_depend_on_the_others():
    C, B = spectrum(0, np.logspace(0, 3, N)), np.random.default_rng(0).normal(size=(N, 3))
    alone = solve(C, np.ones(N), B * [1, 0, 0])
    np.testing.assert_array_equal(alone.solution[:, 0], solve(C, np.ones(N), B).solution[:, 0])
    assert alone.finished.all() and not alone.solution[:, 1:].any()


def test_cg_stops_unfinished_on_an_indefinite_matrix():
    run = solve(spectrum(0, np.linspace(-1, 1, N)), np.ones(N), np.eye(N, 3))
    assert not run.finished.any() and run.steps < N


@given(seeds, st.floats(-6, -2))
def test_the_square_root_has_its_stated_accuracy_and_keeps_a_null_space(seed, digits):
    S = spectrum(seed, np.append(np.logspace(-8, 0, N - 1), 0))
    R = root(S, 10**digits)
    assert np.linalg.norm(R @ R.T - S, 2) <= 10**digits
    assert np.linalg.norm(R @ np.linalg.eigh(S)[1][:, 0]) < 1e-7


@pytest.mark.parametrize(("lowest", "accuracy"), [(0, 1e-10), (-0.1, 1e-3)])
def test_a_square_root_out_of_reach_is_nan(lowest, accuracy):
    assert np.isnan(root(spectrum(0, np.linspace(lowest, 1, N)), accuracy)).all()


def test_triangular_products_equal_full_ones():
    rng = np.random.default_rng(0)
    A, U = rng.normal(size=(5, 389)), np.triu(rng.normal(size=(389, 389)))
    found = jax.jit(
        lambda A, U: (times_upper(A, U), times_lower(A, U.T), mirror(cross_product(A, A)))
    )(A, U)
    for product, expected in zip(found, (A @ U, A @ U.T, A.T @ A), strict=True):
        np.testing.assert_allclose(product, expected, atol=1e-12)


@pytest.mark.parametrize("n", [1, 3, 8, 23])
def test_tiles_give_back_any_number_of_rows(n):
    mesh, rows = jax.sharding.AbstractMesh((4,), ("rows",)), np.arange(1.0, n + 1)

    @jax.jit
    def tiled(rows):
        edge = to_tiles(rows, 2, mesh, "edge")
        return to_tiles(rows, 2, mesh), edge, from_tiles(edge, n, mesh)

    zeros, edge, back = map(np.asarray, tiled(rows))
    assert len(edge) % 4 == 0 and np.isin(edge, rows).all() and zeros.sum() == rows.sum()
    np.testing.assert_array_equal(back, rows)

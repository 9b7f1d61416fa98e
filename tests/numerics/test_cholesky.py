"""A large matrix is factorised in place, with the results of the plain form."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxkern.linalg import cholesky
from jaxkern.runtime.programs import program

x = np.linspace(0, 1, 1030)
SMOOTH = np.exp(-((x[:, None] - x) ** 2))


@pytest.mark.parametrize("scale", [1.0, 1 + x], ids=["one scale", "one for each row"])
def test_it_takes_the_jitter_of_the_plain_form_and_fails_alike(scale, monkeypatch):
    matrices = np.stack([SMOOTH + shift * np.eye(len(x)) for shift in (0.1, -3e-10, -1)])

    def factors():
        return program(jax.vmap(lambda K: cholesky.jittered_cholesky(K, scale)))(matrices)

    calls, in_place = [], cholesky._in_place
    monkeypatch.setattr(cholesky, "_in_place", lambda *a: calls.append(in_place(*a)))
    L, jitter = jax.block_until_ready(factors())
    assert len(calls) == 3
    monkeypatch.setattr(cholesky, "_LARGE", 10**6)
    assert_allclose(jitter, factors()[1])
    assert_allclose(L[0], np.linalg.cholesky(matrices[0]), atol=1e-12)
    assert_allclose(L[1] @ L[1].T - matrices[1], jitter[1] * np.eye(len(x)), atol=1e-13)
    assert np.all(jitter[0] == 0) and np.all(jitter[1] > 0) and np.isnan(L[2]).all()


@pytest.mark.release
def test_a_matrix_too_wide_for_the_buffers_of_two_blas_threads_does_not_crash_the_process():
    # The first pivots are enough to overrun them, and a zero after them ends the work.
    script = """
import jax, numpy as np, threadpoolctl
from jaxkern.linalg.cholesky import lower_factor
M = np.zeros((24_000, 24_000))
M[range(600), range(600)] = 1
with threadpoolctl.threadpool_limits(2):
    assert np.isnan(lower_factor(M)[0, 0])
    del M
    with_pivots = jax.jit(lambda d: lower_factor(jax.numpy.diag(d))[0, 0])
    jax.config.update("jax_enable_x64", True)
    assert np.isnan(with_pivots(1.0 * (np.arange(24_000) < 600)))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_factor_by_halves_is_the_plain_one_with_its_derivative_and_its_failure(monkeypatch):
    monkeypatch.setattr(cholesky, "SAFE_TO_FACTORISE", 30)
    K, factor = SMOOTH[::10, ::10] + 0.1 * np.eye(103), jax.jit(lambda M: cholesky.lower_factor(M))
    assert_allclose(factor(np.triu(K)), np.linalg.cholesky(K), atol=1e-13)
    found, expected = (jax.jvp(f, (K,), (K**2,))[1] for f in (factor, jax.numpy.linalg.cholesky))
    assert_allclose(found, expected, atol=1e-11)
    assert np.isnan(factor(K - np.diag(np.arange(103) == 100))).all()


def test_many_rows_are_whitened_as_by_a_solve_with_its_derivative():
    upper = np.linalg.cholesky(SMOOTH + 0.1 * np.eye(len(x))).T
    rows = np.random.default_rng(0).normal(size=(1030, len(x)))
    expected = np.linalg.solve(upper.T, rows.T).T
    found = jax.jit(jax.vmap(cholesky.whitened, (None, 0)))(upper, np.stack([rows, 2 * rows]))
    assert_allclose(found, [expected, 2 * expected], atol=1e-11)
    slope = jax.jit(jax.grad(lambda c: (cholesky.whitened(c * upper, rows) ** 2).sum()))(1.0)
    assert_allclose(slope, -2 * np.sum(expected**2))

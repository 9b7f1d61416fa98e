"""What is compiled, for how long it is kept, and that the host's loops equal the traced ones."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st

import jaxkern as jk
from jaxkern.runtime import programs, threads
from tests.problems import assert_trees_close, cloud, compilations

GP = jk.GP(jk.RBF(), jk.ConstantMean(), 0.1)


def test_neighbouring_sizes_share_every_program():
    def workflow(n):
        X, y = cloud(n, 1)
        posterior = jk.condition(jk.fit(GP, X, y).model, X, y)
        jk.log_marginal_likelihood(posterior.model, X, y)
        return posterior, jk.predict(posterior, X).interval(0.9)

    workflow(100)
    with compilations() as compiled:
        posterior, (lower, _) = workflow(81)
    assert not compiled
    assert lower.shape == (81,) and posterior.mean_function.centers.shape == (81, 1)


@given(st.integers(1, 40), st.integers(1, 40))
def test_padding_changes_no_answer(n, m):
    (X, y), Q = cloud(n, 1), cloud(m, 1, 1)[0]
    known = np.linspace(0, 0.1, n)
    C, cross = np.exp(-((X - X.T) ** 2) / 2) + np.diag(0.1 + known), np.exp(-((Q - X.T) ** 2) / 2)
    value = -(y @ np.linalg.solve(C, y) + np.linalg.slogdet(2 * np.pi * C)[1]) / 2
    weights = np.linalg.solve(C, cross.T)
    assert_trees_close(jk.log_marginal_likelihood(GP, X, y, y_variance=known), value, 1e-12)
    prediction = jk.predict(jk.condition(GP, X, y, y_variance=known), Q)
    assert_trees_close(prediction, (y @ weights, 1 - np.sum(cross.T * weights, 0)), 1e-12)


def test_a_program_that_has_not_been_used_for_long_is_let_go():
    @programs.program
    def double(x):
        return 2 * x

    first = weakref.ref(double.find((np.ones(1),), {})[0])
    for n in range(2, programs._KEPT + 2):
        assert first() is not None
        double.find((np.ones(n),), {})
    gc.collect()
    assert first() is None


def counts():
    return {pool["num_threads"] for pool in threads._pools().info()}


def test_small_loops_hold_blas_to_one_thread_and_give_the_setting_back():
    with threadpoolctl.threadpool_limits(2, "blas"):
        given = counts()
        with pytest.raises(KeyboardInterrupt), threads.threads_for(10), threads.threads_for(20):
            assert counts() == {1}
            raise KeyboardInterrupt
        with threads.threads_for(threads.SHARED_FROM):
            assert counts() == given


def test_loops_in_several_threads_leave_blas_to_the_user():
    entered, may_leave = threading.Event(), threading.Event()

    def loop():
        with threads.threads_for(10):
            entered.set()
            may_leave.wait(10)

    def limited():
        with threadpoolctl.threadpool_limits(3, "blas"):
            return counts()

    with ThreadPoolExecutor(1) as worker:
        with threadpoolctl.threadpool_limits(2, "blas"):
            with threads.threads_for(10):
                second = worker.submit(loop)
                entered.wait(10)
            may_leave.set()
            second.result()
            assert counts() == {2}
        with threads.threads_for(10):
            pass
        assert worker.submit(limited).result() == {3}


def test_programs_that_need_no_callback_have_none():
    X, y = cloud(100, 1)

    def workflow(X, y):
        return jk.predict(jk.condition(jk.fit(GP, X, y).model, X, y), X)

    assert "callback" not in jax.jit(workflow).lower(X, y).as_text()


@pytest.mark.slow
def test_the_hosts_solution_is_that_under_jit():
    t = np.linspace(0, 1, 8)
    f = jk.KernelFunction(jk.Matern52(0.5), t)

    def solve(level):
        def through(f, _):
            return jnp.exp(f(1.0)) - level

        return jk.min_norm(f, through, lambda f, _: jk.evaluate(f, t) - 0.5 + t)

    assert_trees_close(solve(2.0).value, jax.jit(solve)(2.0).value, 1e-6)


def test_a_mean_may_close_over_an_array_that_varies_under_shard_map():
    def one(slope):
        gp = jk.GP(jk.RBF(), lambda x: slope[0] * x[0], 1.0)
        return jk.log_marginal_likelihood(gp, [1.0], [5.0])[None]

    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], ("d",)), jax.sharding.PartitionSpec("d")
    mapped = jax.shard_map(one, mesh=mesh, in_specs=spec, out_specs=spec)
    assert_trees_close(jax.jit(jax.grad(lambda s: mapped(s)[0]))(np.array([2.0])), (5 - 2) / 2)

import functools
import re

import clarabel
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from scipy import sparse

import jaxkern as jk
from jaxkern.constrained import sqp
from jaxkern.constrained.problem import Problem, Sizes
from jaxkern.runtime import status
from jaxkern.runtime.jaxprs import is_affine

N, EQUALITIES, M = 18, 6, 26


def random_program(seed):
    """Rows Cx + c: plain, rank-deficient, repeated, degenerate, infeasible or ill-conditioned."""
    rng, kind = np.random.default_rng(seed), seed % 8
    C = rng.standard_normal((M, N))
    if kind in (1, 5):
        C = C[:, :5] @ rng.standard_normal((5, N))
    if kind == 2:
        C[3:6], C[16:], C[6] = 2 * C[:3], C[6:16], C[0]
    if kind == 3:
        C[:, -1], C[:, -3], C[-1] = C[:, -2], 0, 0
    if kind == 7:
        C *= np.logspace(0, -3, N)
    slack = rng.exponential(size=M) * (rng.random(M) < (0.2 if kind == 4 else 0.7))
    c = slack * (np.arange(M) >= EQUALITIES) - C @ rng.standard_normal(N)
    if kind == 5 or seed % 16 == 0:
        c += rng.standard_normal(M) * 10.0 ** rng.integers(-3, 1)
    if kind == 6:
        weights = rng.random(4)
        C[-1] = C[0] - weights @ C[6:10]
        c[-1] = c[0] - weights @ c[6:10] - 10.0 ** rng.integers(-3, 1)
    return C, c


def by_clarabel(C, c, penalised):
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    P = sparse.diags(1.0 * (np.arange(N) < penalised)).tocsc()
    cones = [clarabel.ZeroConeT(EQUALITIES), clarabel.NonnegativeConeT(M - EQUALITIES)]
    return clarabel.DefaultSolver(P, np.zeros(N), sparse.csc_matrix(-C), c, cones, settings).solve()


@functools.partial(jax.jit, static_argnums=2)
def solve(C, c, penalised):
    problem = Problem(Partial(lambda x: C @ x + c), None, Sizes(penalised, EQUALITIES), affine=True)
    return sqp.solve(problem, jnp.zeros(N), 1e-6, 1)


@pytest.mark.parametrize("decades", [0, 6])
@pytest.mark.parametrize("penalised", [N - 3, N])
def test_random_programs_agree_with_clarabel_in_any_units(decades, penalised):
    infeasible = 0
    for seed in range(200):
        C, c = random_program(seed)
        units = 10 ** np.random.default_rng(seed).uniform(-decades, decades, M + N + 1)
        rows, size = units[:M], units[-1]
        columns = np.where(np.arange(N) < penalised, 1, units[M:-1])
        peer = by_clarabel(C, c, penalised)
        point, ours = solve(rows[:, None] * C * columns, rows * c * size, penalised)
        assert (ours.status == status.CONVERGED) == (ours.residual <= 1e-6)
        if str(peer.status) == "PrimalInfeasible":
            assert ours.status == status.INFEASIBLE, seed
            infeasible += 1
            continue
        assert str(peer.status) == "Solved" and ours.status == status.CONVERGED, seed
        x, multipliers = (
            np.array(point.x) * columns / size,
            np.array(point.multipliers) * rows / size,
        )
        z, values = x * (np.arange(N) < penalised), C @ x + c
        assert_allclose(z @ z / 2, peer.obj_val, rtol=1e-6, atol=1e-7)
        assert_allclose(multipliers @ C, z, atol=1e-6)
        assert_allclose(values[:EQUALITIES], 0, atol=1e-7)
        assert values[EQUALITIES:].min() > -1e-7 and multipliers[EQUALITIES:].min() >= 0
    assert 40 < infeasible < 80


def ellipse(x, level):
    """Three redundant equalities, whose gradients vanish at the origin."""
    q = x[0] ** 2 + 4 * x[1] ** 2
    return jnp.stack([q - level, 2 * (q - level), q**3 - level**3])


def logarithm(x, level):
    """Newton's full step from far above the solution lands in NaN."""
    return jnp.log(jnp.sum(x) + 20)[None] - level


def waechter_biegler(x, level):
    """A problem on which line-search interior-point methods stall."""
    return jnp.stack([x[1] ** 2 - x[2] - 1, x[1] - x[3] - 0.5, x[0] - x[1] - level, x[2], x[3]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constraints", "sizes", "start", "answers"),
    [
        (ellipse, Sizes(2, 3), [0, 0], {1: 0.25, -1: None}),
        (ellipse, Sizes(2, 3), [3, 0], {1: 0.25}),
        (logarithm, Sizes(2, 1), [0, 0], {-3: (20 - np.exp(-3)) ** 2 / 2}),
        (waechter_biegler, Sizes(1, 3), [0, -2, 1, 1], {5: 36}),
    ],
)
def test_hard_nonlinear_problems_are_solved_from_many_starts(constraints, sizes, start, answers):
    shifts = np.random.default_rng(0).normal(0, 3, (8, len(start))) * np.sign(np.arange(8))[:, None]
    for level, answer in answers.items():
        for shift in shifts:
            point, result = search(constraints, start + shift, float(level), sizes)
            assert result.status == (status.INFEASIBLE if answer is None else status.CONVERGED)
            if answer is not None:
                assert_allclose(np.sum(np.array(point.x)[: sizes.penalised] ** 2), answer, 1e-7)


@functools.partial(jax.jit, static_argnums=(0, 3))
def search(constraints, start, level, sizes):
    return sqp.solve(
        Problem(Partial(lambda x: constraints(x, level)), None, sizes), start, 1e-6, 200
    )


def test_constants_are_within_the_range_of_a_tpus_float64():
    x = np.linspace(0, 1, 5)

    def solved(y):
        f, above = jk.KernelFunction(jk.RBF(), x), lambda f, y: jnp.exp(jk.evaluate(f, x)) - y
        pair = lambda f, y: (f(0.0), f(1.0))  # noqa: E731
        least = jk.min_norm(f, None, above, complementarity=pair, args=y, throw=False)
        return least, jk.svm(jk.RBF(), y, x > 0.5, throw=False)

    text = jax.jit(solved).lower(x).as_text()
    numbers = re.findall(r"dense<([^>]+)> : tensor<f64>", text)
    numbers = [np.uint64(int(n, 16)).view(float) if "x" in n else float(n) for n in numbers]
    sizes, limits = np.abs([n for n in numbers if np.isfinite(n)]), np.finfo(np.float32)
    assert 0.995 in sizes  # of the interior-point method
    assert float(limits.tiny) <= sizes[sizes > 0].min() and sizes.max() <= float(limits.max)


def test_only_affine_functions_are_taken_to_be_affine():
    x = jnp.zeros(3)
    assert is_affine(lambda x: jnp.cumsum(2 * x) + jnp.exp(1.0), x)
    assert not any(is_affine(f, x) for f in (jnp.abs, jax.nn.relu, lambda x: x**3))
    steps = jnp.sign, jnp.floor, lambda x: x + (x > 0), lambda x: jax.lax.map(jnp.round, x)
    assert not any(is_affine(f, x) for f in steps)


def test_a_loop_is_affine_if_its_carry_stays_so():
    def loop(update):
        return lambda x: jax.lax.scan(lambda c, v: (update(c, v), c), 1.0, x)[1]

    assert is_affine(loop(lambda c, v: 2 * c + v), jnp.zeros(3))
    assert not is_affine(loop(lambda c, v: c * v), jnp.zeros(3))

import clarabel
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxkern as jk

x = np.linspace(0, 1, 12)
KERNEL = jk.Matern32(0.3)
K = np.asarray(jk.gram(KERNEL, x))
F = jk.KernelFunction(KERNEL, x, mean=jk.ConstantMean())


def squares(f, args):
    return jnp.sum(args["w"] * (jk.evaluate(f, x) - args["y"]) ** 2)


def level(f, args):
    return args["A"] @ jk.evaluate(f, x) - args["a"]


def limits(f, args):
    return args["B"] @ jk.evaluate(f, x) - args["b"]


def convex_problem(seed):
    rng = np.random.default_rng(seed)
    A, B, feasible = rng.normal(size=(2, 12)), rng.normal(size=(7, 12)), rng.normal(size=12)
    data = {"w": rng.uniform(0.1, 2, 12), "y": 3 * rng.normal(size=12), "A": A, "B": B}
    return data | {"a": A @ feasible, "b": B @ feasible - rng.uniform(size=7)}


def solve(args, penalty=0.3, **options):
    return jk.min_loss(
        F, squares, penalty, equalities=level, inequalities=limits, args=args, **options
    )


def objective(f, args, penalty=0.3):
    return squares(f, args) + penalty / 2 * f.coefficients @ K @ f.coefficients


def by_clarabel(P, q, A, b, equalities):
    """min ½vᵀPv + qᵀv with Av − b zero in the first rows, and not negative in the others."""
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel = False, 1e-12, 1e-12
    cones = [clarabel.ZeroConeT(equalities), clarabel.NonnegativeConeT(len(b) - equalities)]
    P, A = sparse.csc_matrix(np.triu(P)), sparse.csc_matrix(-A)
    return clarabel.DefaultSolver(P, q, A, -b, cones, settings).solve()


def test_convex_problems_agree_with_clarabel_in_value_and_multipliers():
    H = np.c_[np.linalg.cholesky(K), np.ones(12)]
    for seed in range(100):
        d, penalty = convex_problem(seed), 10.0 ** (seed % 5 - 3)
        P = 2 * H.T @ (d["w"][:, None] * H) + penalty * np.diag(np.arange(13) < 12)
        rows, right = np.r_[d["A"], d["B"]] @ H, np.r_[d["a"], d["b"]]
        peer = by_clarabel(P, -2 * H.T @ (d["w"] * d["y"]), rows, right, 2)
        found = solve(d, penalty)
        expected = peer.obj_val + d["w"] @ d["y"] ** 2
        assert_allclose(objective(found.value, d, penalty), expected, rtol=1e-7)
        multipliers = np.r_[found.multipliers["equalities"], found.multipliers["inequalities"]]
        assert_allclose(multipliers, peer.z, rtol=1e-4, atol=1e-5)
        assert found.violation < 1e-9


def test_a_multiplier_is_the_derivative_of_the_optimum_in_its_constraint():
    d = convex_problem(0)
    found = solve(d).multipliers
    slopes = jax.grad(lambda d: objective(solve(d).value, d))(d)
    assert (found["inequalities"] > 0).any()
    for name, key in ("equalities", "a"), ("inequalities", "b"):
        assert_allclose(slopes[key], found[name], atol=1e-7)
        moved = [d | {key: d[key] + step} for step in (1e-5, -1e-5)]
        up, down = (objective(solve(each).value, each) for each in moved)
        assert_allclose((up - down) / 2e-5, found[name].sum(), rtol=1e-5)


def test_min_norms_multipliers_are_those_of_the_whole_squared_norm():
    y = np.sin(5 * x)
    found = jk.min_norm(jk.KernelFunction(KERNEL, x), lambda f, _: {"fit": jk.evaluate(f, x) - y})
    assert_allclose(found.multipliers["equalities"]["fit"], 2 * np.linalg.solve(K, y), atol=1e-8)
    assert found.multipliers["inequalities"] is None


def test_with_no_constraint_it_is_kernel_ridge():
    d = convex_problem(1) | {"w": np.ones(12)}
    expected = jk.kernel_ridge(KERNEL, x, d["y"], 0.15, mean=jk.ConstantMean())
    found = jk.min_loss(F, squares, 0.3, args=d).value
    assert_allclose(found.coefficients, expected.coefficients, atol=1e-8)


def test_a_failure_names_the_worst_constraint_and_returns_the_best_point():
    def clash(f, _):
        return {"floor": jk.evaluate(f, x) + 1, "roof": 5 - 9.0 * (x == x[4]) - jk.evaluate(f, x)}

    with pytest.raises(jk.ConvergenceError, match=r"inequalities.*(floor|roof).*\b4\b.*off by"):
        jk.min_norm(F, inequalities=clash)
    found = jk.min_norm(F, inequalities=clash, throw=False)
    assert not found.converged
    worst = -min(part.min() for part in clash(found.value, None).values())
    assert_allclose(found.violation, worst)
    assert 1.5 - 1e-6 <= worst <= 4


@pytest.mark.parametrize("penalty", [1e-10, 1e-12, 1e-14, 0.0])
def test_least_squares_solves_an_equation_at_a_tiny_penalty(penalty):
    times = np.linspace(0, 3, 20)

    def logistic(f, _):
        return f(0.0) - 0.1, jax.vmap(lambda t: jax.grad(f)(t) - 2 * f(t) * (1 - f(t)))(times)

    f = jk.least_squares(jk.KernelFunction(jk.RBF(0.7), times), logistic, penalty).value
    assert_allclose(jk.evaluate(f, times), 1 / (1 + 9 * np.exp(-2 * times)), atol=1e-3)


def noisy_rows(n=40):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=n)
    return X, 50 + np.sin(6 * X) + X * rng.normal(size=n)


def test_each_quantile_has_its_share_of_the_rows_below_it():
    (X, y), quantiles = noisy_rows(), np.array([0.5, 0.1, 0.9])
    found = jk.quantile_regression(KERNEL, X, y, quantiles, 0.5)
    curves = np.asarray(jk.evaluate(found.value, X))
    below, on = (y[:, None] < curves - 1e-6).sum(0), (abs(y[:, None] - curves) <= 1e-6).sum(0)
    assert found.multipliers["inequalities"].max() < 1e-6
    assert np.all((below <= 40 * quantiles + 1e-6) & (40 * quantiles - 1e-6 <= below + on))


def test_quantile_curves_do_not_cross_and_agree_with_clarabel():
    (X, y), quantiles, n = noisy_rows(), np.array([0.4, 0.5, 0.6]), 40
    found = jk.quantile_regression(KERNEL, X, y, quantiles, 0.01)
    f, G = found.value, np.asarray(jk.gram(KERNEL, X))
    r = y[:, None] - np.asarray(jk.evaluate(f, X))
    assert np.diff(r).max() < 1e-8 and found.multipliers["inequalities"].max() > 1e-3
    value = np.maximum(quantiles * r, (quantiles - 1) * r).sum()
    value += 0.005 * np.trace(f.coefficients.T @ G @ f.coefficients)

    H, I = np.kron(np.eye(3), np.c_[np.linalg.cholesky(G), np.ones(n)]), np.eye(3 * n)
    tau, Y = np.repeat(quantiles, n), np.tile(y, 3)
    A = np.block([[tau[:, None] * H, I], [(tau[:, None] - 1) * H, I], [H[n:] - H[:-n], 0 * I[n:]]])
    P = np.diag(np.r_[np.tile(0.01 * (np.arange(n + 1) < n), 3), np.zeros(3 * n)])
    q, b = np.r_[np.zeros(3 * n + 3), np.ones(3 * n)], np.r_[tau * Y, (tau - 1) * Y, np.zeros(80)]
    assert_allclose(value, by_clarabel(P, q, A, b, 0).obj_val, rtol=1e-6)


@pytest.mark.parametrize(
    ("quantiles", "penalty", "message"),
    [([5, 95], 1.0, "between 0 and 1"), ([], 1.0, "list of numbers"), (0.5, 0.0, "positive")],
)
def test_bad_quantiles_are_refused(quantiles, penalty, message):
    with pytest.raises(ValueError, match=message):
        jk.quantile_regression(KERNEL, *noisy_rows(), quantiles, penalty)

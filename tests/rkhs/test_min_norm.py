import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_bvp

import jaxkern as jk

TIMES, CHECK = np.linspace(0, 40, 41), np.linspace(0, 50, 100)
A, DELTA, RHO = 1 / 3, 0.1, 0.11
X = np.array([0, 0.1, 0.25, 0.3, 0.35, 0.6, 0.8, 1])
Y = np.array([0, 0.01, 0.02, 0.5, 0.95, 0.97, 0.99, 1])
GRID = np.linspace(0, 1, 50)


@jax.jit
def path(start, rate, times):
    return start + jax.vmap(lambda t: rate.integral(0.0, t))(times)


def growth(u, args):
    k0, kinked = args
    times = u["dk"].centers[:, 0]
    k, mu = path(k0, u["dk"], times), path(u["mu0"], u["dmu"], times)

    def output(k):
        return jnp.where(kinked > 0, 0.5 * jnp.maximum(k**A, 3 * k**A - 2.5), k**A)

    return (
        jk.evaluate(u["dk"], times) - (output(k) - DELTA * k - 1 / mu),
        jk.evaluate(u["dmu"], times) + mu * (jax.vmap(jax.grad(output))(k) - DELTA - RHO),
    )


def solve_growth(k0, kernel=jk.Matern12(10.0), times=TIMES, kinked=0.0, mu0=1.0, **options):
    rate = jk.KernelFunction(kernel, times)
    return jk.min_norm({"dk": rate, "dmu": rate, "mu0": mu0}, growth, args=(k0, kinked), **options)


def saddle_path(k0):
    steady = ((DELTA + RHO) / A) ** (1 / (A - 1))

    def rates(_, y):
        return [y[0] ** A - DELTA * y[0] - y[1], y[1] * (A * y[0] ** (A - 1) - DELTA - RHO)]

    t = np.linspace(0, 200, 400)
    guess = [steady + (k0 - steady) * np.exp(-0.2 * t), np.ones(400)]
    ends = lambda a, b: [a[0] - k0, b[0] - steady]  # noqa: E731
    return solve_bvp(rates, ends, t, guess, tol=1e-9, max_nodes=100_000).sol


def test_the_asset_price_has_no_bubble_and_takes_one_step():
    def pricing(u, _):
        dividend = 0.1 - 0.09 * np.exp(-0.2 * TIMES)
        return jk.evaluate(u[1], TIMES) - (0.1 * path(*u, TIMES) - dividend)

    solution = jk.min_norm((0, jk.KernelFunction(jk.Matern12(10.0), TIMES)), pricing)
    error = path(*solution.value, CHECK) / (1 - 0.3 * np.exp(-0.2 * CHECK)) - 1
    assert solution.steps == 1
    assert_allclose(np.max(np.abs(error)), 7.2e-4, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "n", "errors"),
    [
        (jk.Matern12, 41, (1.8e-3, 2.9e-3)),
        (jk.Matern32, 41, (5.9e-4, 1.1e-3)),
        (jk.Matern52, 41, (1.4e-4, 5.5e-4)),
        (jk.Matern52, 161, (1.2e-5, 5e-6)),
    ],
)
def test_growth_follows_the_saddle_path(family, n, errors):
    u, (k, c) = solve_growth(1.0, family(10.0), np.linspace(0, 40, n)).value, saddle_path(1)(CHECK)
    assert_allclose([c[0], saddle_path(1)(10)[0]], [0.693383, 1.886227], atol=1e-6)
    found = path(1.0, u["dk"], CHECK) / k - 1, 1 / path(u["mu0"], u["dmu"], CHECK) / c - 1
    assert_allclose(np.max(np.abs(np.array(found)), axis=1), errors, rtol=0.1)


@pytest.mark.slow
def test_growth_solves_from_every_capital_in_one_vmap():
    starts = np.append(np.linspace(0.2, 5, 25), ((DELTA + RHO) / A) ** (1 / (A - 1)))
    solutions = jax.jit(jax.vmap(lambda k0: solve_growth(k0, throw=False)))(starts)
    assert solutions.converged.all()
    ends = starts + jax.vmap(lambda rate: rate.integral(0, 40))(solutions.value["dk"])
    assert_allclose(ends, starts[-1], rtol=0.01)
    consumption = [saddle_path(k0)(0)[1] for k0 in starts[4::5]]
    assert_allclose(1 / solutions.value["mu0"][4::5], consumption, rtol=5e-3)


@pytest.mark.parametrize(("k0", "steady"), [(0.5, 0.707), (1.0, 0.707), (3.0, 3.674), (4.0, 3.674)])
def test_a_kink_in_output_makes_two_steady_states(k0, steady):
    assert_allclose(k0 + solve_growth(k0, kinked=1.0).value["dk"].integral(0, 40), steady, 5e-3)


@pytest.mark.parametrize("mu0", [0.01, 0.1, 10.0])
def test_growth_survives_a_poor_start(mu0):
    assert_allclose(1 / solve_growth(1.0, mu0=mu0).value["mu0"], 0.693383, rtol=3e-3)


def test_a_control_problem_with_a_bound_has_its_closed_form():
    # The least ∫u² that takes x′ = u from 0 to 1 is u = 1; a bound u(t) ≤ 4t tilts it.
    t = (np.arange(40) + 0.5) / 40
    control = jk.KernelFunction(jk.RBF(1e-4), t)

    def arrive(u, _):
        return jnp.expm1(jnp.mean(jk.evaluate(u, t)) - 1)

    def bound(u, slope):
        return (slope * t + 1) ** 2 - (jk.evaluate(u, t) + 1) ** 2

    def plateau(slope):
        return jk.min_norm(control, arrive, bound, args=slope).value(t[-1])

    def exact(slope):
        below = t < (slope - jnp.sqrt(slope**2 - 2 * slope)) / slope
        return (40 - slope * jnp.sum(t * below)) / jnp.sum(~below)

    assert_allclose(*(jax.jit(jax.value_and_grad(f))(4.0) for f in (plateau, exact)), rtol=1e-7)


def test_a_nonlinear_boundary_value_problem_takes_its_lower_branch():
    # Bratu: f″ + exp f = 0 with f(0) = f(1) = 0 has two solutions; the other reaches 4.09.
    t = np.linspace(0, 1, 15)

    def bratu(f, _):
        return f(0.0), f(1.0), jax.vmap(lambda t: jax.hessian(f)(t) + jnp.exp(f(t)))(t)

    f = jk.min_norm(jk.KernelFunction(jk.RBF(0.2), np.linspace(-0.3, 1.3, 25)), bratu).value
    assert_allclose(f(0.5), 0.1405392144, atol=1e-5)


def test_failures_are_told_apart():
    with pytest.raises(jk.ConvergenceError, match="non-finite"):
        solve_growth(-1.0)
    with pytest.raises(jk.ConvergenceError, match="out of steps"):
        solve_growth(1.0, max_steps=2)
    solution = solve_growth(1.0, max_steps=2, throw=False)
    assert not solution.converged and solution.steps == 2 and solution.residual > 1e-6
    with pytest.raises(ValueError, match="infeasible"):
        solve_monotone(Y[::-1])


def test_new_values_need_no_compilation(caplog):
    solve_growth(1.0)
    with jax.log_compiles():
        solve_growth(2.0, jk.Matern12(5.0), 0.9 * TIMES, mu0=2.0, max_steps=50)
    assert "Compiling" not in caplog.text


def differences(f, point, h=1e-5):
    return [(f(point + h * e) - f(point - h * e)) / (2 * h) for e in np.eye(len(point))]


@pytest.mark.slow
def test_growth_gradients_match_differences_of_full_solves():
    def consumption(p):
        return 1 / solve_growth(p[0], jk.Matern12(p[1])).value["mu0"]

    point = np.array([1.0, 10.0])
    assert_allclose(jax.grad(consumption)(point), differences(consumption, point, 1e-4), rtol=1e-5)


def through(f, y):
    return jk.evaluate(f, X) - y


def rising(f, _):
    return jnp.diff(jk.evaluate(f, GRID))


def solve_monotone(y, lengthscale=0.3, inequalities=rising):
    f = jk.KernelFunction(jk.Matern52(lengthscale), np.append(X, GRID))
    return jk.min_norm(f, through, inequalities, args=y)


@pytest.mark.parametrize("unit", [1.0, 1e-8, 1e8])
def test_monotone_interpolation_has_the_known_norm_in_any_units(unit):
    assert_allclose((jk.rkhs_norm(solve_monotone(unit * Y).value) / unit) ** 2, 121.284826, 1e-7)


@pytest.mark.slow
def test_gradients_through_active_inequalities_match_differences():
    def value(p):
        return solve_monotone(Y + p[0] * X**2, p[1]).value(0.33)

    point = np.array([0.0, 0.3])
    for transform in (jax.jacfwd, jax.grad):
        assert_allclose(transform(value)(point), differences(value, point, 1e-3), rtol=1e-4)


def test_linear_inequalities_take_one_step():
    assert solve_monotone(Y).steps == 1


def test_rows_that_cancel_to_rounding_constrain_nothing():
    twins = np.sort(np.append(GRID, np.nextafter(GRID, 2)))
    f = solve_monotone(Y, inequalities=lambda f, _: jnp.diff(jk.evaluate(f, twins))).value
    assert_allclose(jk.rkhs_norm(f) ** 2, 121.284826, 1e-7)


def test_point_constraints_equal_interpolate_on_a_singular_gram_matrix():
    x, mean = np.linspace(0, 1, 100), jk.ConstantMean()
    f = jk.KernelFunction(jk.RBF(0.3), x, mean=mean)
    f = jk.min_norm(f, lambda f, y: jk.evaluate(f, x) - y, args=np.sin(6 * x)).value
    expected = jk.interpolate(jk.RBF(0.3), x, np.sin(6 * x), mean=mean)
    assert_allclose(jk.evaluate(f, GRID), jk.evaluate(expected, GRID), atol=1e-6)


def test_second_derivatives_reach_values_that_constraints_close_over():
    def value(level):
        f = jk.KernelFunction(jk.RBF(), [0.0])
        return jk.min_norm(f, lambda f, _: jnp.exp(f(0.0)) - level).value(0.0)

    assert_allclose(jax.jit(jax.hessian(value))(2.0), -1 / 4)


@pytest.mark.slow
def test_a_budget_for_the_error_with_an_intercept_is_ridge_regression():
    x = np.linspace(0, 4000, 25)
    y = 600 + np.sqrt(x) * 10 + np.random.default_rng(0).normal(size=25)
    f = jk.KernelFunction(jk.Matern52(2000.0), x, mean=jk.ConstantMean())

    def within(f, budget):
        values = jk.evaluate(f, x)
        return budget - jnp.mean((values - y) ** 2), jnp.diff(values)

    # At the solution no constraint has a slope in the intercept.
    ridge = jk.evaluate(jk.kernel_ridge(f.kernel, x, y, 0.01, mean=f.mean), x)
    assert np.all(np.diff(ridge) > 0)
    tight = jk.min_norm(f, None, within, args=np.mean((ridge - y) ** 2)).value
    assert_allclose(jk.evaluate(tight, x), ridge, 1e-6)
    # A constant meets a loose budget, and its differences are all rounding.
    loose = jk.min_norm(f, None, within, args=1.2 * np.var(y)).value
    assert jk.rkhs_norm(loose) < 1e-6 and within(loose, 1.2 * np.var(y))[0] > -1e-6


def test_a_large_free_number_hides_no_contradiction_elsewhere():
    def equations(u, _):
        return u["f"](0.0) + u["shift"] - 1.7e9, u["f"](1.0) - 1, u["f"](1.0) - 1.001

    with pytest.raises(jk.ConvergenceError):
        jk.min_norm({"f": jk.KernelFunction(jk.RBF(), [0.0, 1.0]), "shift": 1.7e9}, equations)


def test_a_changed_global_is_not_stale_and_frozen_leaves_stay():
    settings = {"level": 1.0}

    def reach(u, _):
        return u["f"](0.0) + u["shift"] - settings["level"]

    unknowns = {"f": jk.KernelFunction(jk.RBF(), [0.0]), "shift": 0.25}
    for settings["level"] in (1.0, 2.0):
        u = jk.min_norm(unknowns, reach, frozen=lambda u: u["shift"]).value
        assert_allclose([u["f"](0.0), u["shift"]], [settings["level"] - 0.25, 0.25])


@pytest.mark.slow
def test_float32_works():
    solution = solve_growth(1.0, times=TIMES.astype(np.float32))
    assert solution.value["mu0"].dtype == np.float32
    assert_allclose(1 / solution.value["mu0"], 0.693383, rtol=5e-3)


@pytest.mark.parametrize(
    ("unknowns", "equalities", "message"),
    [
        ({}, through, "nothing to solve for"),
        ({"a": np.nan}, through, r"unknowns\['a'\] has nan"),
        (1.0, 0.0, "equalities is 0.0"),
        (1.0, lambda u, _: u == 2, "a - b"),
        (1.0, lambda u, _: None, "returned None"),
    ],
)
def test_bad_input_is_refused_by_name(unknowns, equalities, message):
    with pytest.raises(ValueError, match=message):
        jk.min_norm(unknowns, equalities)


@pytest.mark.parametrize("bend", [lambda v: v, jnp.sinh], ids=["linear", "nonlinear"])
def test_an_infinite_bound_is_no_constraint(bend):
    t = np.linspace(0, 4, 9)
    lower = np.where(t == 2, bend(1.0), -np.inf)
    f = jk.KernelFunction(jk.Matern52(), t)
    f = jk.min_norm(f, None, lambda f, lower: bend(jk.evaluate(f, t)) - lower, args=lower).value
    assert_allclose(f(1.5), 0.82865, atol=1e-5)

"""Economic models and a PDE, with their reference solutions. The benchmarks use them too."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_bvp

import jaxkern as jk

ALPHA, DELTA, RHO, ETA = 0.33, 0.06, 0.04, 0.76
CHI = DELTA ** (1 - ETA)


def countries(n):
    """Each country's productivity, and its capital at first and in the end."""
    z = np.linspace(0.8, 1.2, n)
    steady = (ALPHA * z * ETA / (RHO + ETA * DELTA)) ** (1 / (1 - ALPHA))
    return z, steady * np.linspace(1.2, 0.6, n), steady


def rates(k, value, mu, z):
    """k′, λ′ and the excess of consumption over what is left for it."""
    i = (CHI * ETA * value / mu) ** (1 / (1 - ETA))
    dk = k * (CHI * i**ETA - DELTA)
    dvalue = (RHO + DELTA - (1 - ETA) * CHI * i**ETA) * value - mu * ALPHA * z * k ** (ALPHA - 1)
    return dk, dvalue, mu**-0.5 - (z * k**ALPHA - k * i).mean(axis=-1, keepdims=True)


def world_unknowns(n, times, lengthscale=20.0):
    rate = jk.KernelFunction(jk.Matern52(lengthscale), times, np.zeros((len(times), n)))
    mu = jk.KernelFunction(rate.kernel, times, mean=jk.ConstantMean(1.0))
    return {"dk": rate, "dvalue": rate, "mu": mu, "value0": np.full(n, 1 / ETA)}


def world(u, args):
    z, k0 = args

    def at(t):
        k, value = k0 + u["dk"].integral(0.0, t), u["value0"] + u["dvalue"].integral(0.0, t)
        dk, dvalue, excess = rates(k, value, u["mu"](t), z)
        return {"capital": u["dk"](t) - dk, "value": u["dvalue"](t) - dvalue, "goods": excess}

    return jax.vmap(at)(u["mu"].centers[:, 0])


def capital(u, k0, times):
    return k0 + jax.vmap(lambda t: u["dk"].integral(0.0, t))(times)


def world_reference(n):
    """k(t) of shape (t, n), by collocation on [0, 300] with k(300) at its steady state."""
    z, k0, steady = countries(n)

    def slopes(_, y):
        k, value, mu = y[:n].T, y[n:].T, np.ones((y.shape[1], 1))
        for _ in range(12):  # Newton's method on the goods market, by a complex step
            excess = rates(k, value, mu * (1 + 1e-20j), z)[2]
            mu = mu * np.exp(-1e-20 * excess.real / excess.imag)
        return np.hstack(rates(k, value, mu, z)[:2]).T

    t = 300 * np.linspace(0, 1, 40) ** 2
    mu = np.mean(z * steady**ALPHA - DELTA * steady) ** -2
    k = steady[:, None] + (k0 - steady)[:, None] * np.exp(-0.05 * t)
    ends = lambda a, b: np.append(a[:n] - k0, b[:n] - steady)  # noqa: E731
    found = solve_bvp(slopes, ends, t, np.vstack([k, 0 * k + mu / ETA]), tol=1e-5)
    assert found.success
    return lambda times: found.sol(times)[:n].T


def wave(X, frequency):
    return np.prod(np.sin(frequency * np.pi * X), axis=1)


def membrane(X):
    """The solution u of the PDE, and g = −Δu + u³."""
    u = wave(X, 1) + 2 * wave(X, 4)
    return u, 2 * np.pi**2 * (wave(X, 1) + 32 * wave(X, 4)) + u**3


def square(side):
    """A grid on the unit square: side² inner points, and those on the boundary."""
    X = np.stack(np.meshgrid(*[np.linspace(0, 1, side + 2)] * 2), axis=-1).reshape(-1, 2)
    on_edge = (X % 1 == 0).any(axis=1)
    return X[~on_edge], X[on_edge]


def elliptic_problem(side):
    """The unknown, the equalities and the args of −Δu + u³ = g, with u = 0 on the boundary."""
    inner, edge = square(side)
    laplacians = jk.observe.linear(lambda f, x: jnp.trace(jax.hessian(f)(x)), inner, order=2)
    centers = jk.observe.stack(np.vstack([inner, edge]), laplacians)

    def equations(u, g):
        return -jk.evaluate(u, laplacians) + jk.evaluate(u, inner) ** 3 - g, jk.evaluate(u, edge)

    return jk.KernelFunction(jk.RBF(0.2), centers), equations, membrane(inner)[1]


def obstacle_problem(n, kernel=jk.Matern52(0.5)):
    """u(±1) = 0, and u ≥ height − 2x² is complementary to −u″ ≥ 0. `args` is the height."""
    centers = np.linspace(-1, 1, n)
    x = centers[1:-1]

    def contact(u, height):
        return jk.evaluate(u, x) - (height - 2 * x**2), -jax.vmap(jax.hessian(u))(x)

    ends = lambda u, _: (u(-1.0), u(1.0))  # noqa: E731
    return {
        "unknowns": jk.KernelFunction(kernel, centers),
        "equalities": ends,
        "complementarity": contact,
    }


def saver(u, wealth, t):
    """Assets and consumption at time t."""
    return wealth + u["da"].integral(0.0, t), u["c0"] + u["dc"].integral(0.0, t)


def borrowing_problem(n, kernel=jk.Matern12(5.0)):
    """a′ = 0.02a + 1 − c, c′/c = −0.08 + ν, a(20) = 0, and a ⊥ ν. `args` is a(0)."""
    times = np.linspace(0, 20, n)

    def equations(u, wealth):
        a, c = jax.vmap(lambda t: saver(u, wealth, t))(times)
        da, dc, nu = (jk.evaluate(u[name], times) for name in ("da", "dc", "nu"))
        return {"budget": da - (0.02 * a + 1 - c), "euler": dc / c + 0.08 - nu, "end": a[-1]}

    def limit(u, wealth):
        return jax.vmap(lambda t: saver(u, wealth, t)[0])(times), jk.evaluate(u["nu"], times)

    f = jk.KernelFunction(kernel, times)
    unknowns = {"da": f, "dc": f, "nu": f, "c0": 1.0}
    return {"unknowns": unknowns, "equalities": equations, "complementarity": limit}


VISCOSITY = 0.02


def burgers_points(n, seed=0):
    """Random points (t, x): n inside, and n/5 on the boundary with the values of u there."""
    rng, third = np.random.default_rng(seed), n // 15
    inner = rng.uniform([0, -1], [1, 1], (n, 2))
    sides = np.c_[rng.uniform(size=2 * third), np.repeat([-1.0, 1.0], third)]
    first = np.c_[np.zeros(n // 5 - 2 * third), rng.uniform(-1, 1, n // 5 - 2 * third)]
    edge = np.vstack([first, sides])
    return inner, edge, -np.sin(np.pi * edge[:, 1]) * (edge[:, 0] == 0)


def burgers_problem(n, seed=0):
    """uₜ + uuₓ = 0.02uₓₓ, from u(0, x) = −sin πx and with u(t, ±1) = 0."""
    inner, edge, known = burgers_points(n, seed)
    ut, ux = (jk.observe.derivatives(inner, axis) for axis in (0, 1))
    uxx = jk.observe.derivatives(inner, 1, order=2)
    centers = jk.observe.stack(np.vstack([inner, edge]), ut, ux, uxx)

    def equations(u, known):
        value, dt, dx, dxx = (jk.evaluate(u, rows) for rows in (inner, ut, ux, uxx))
        return dt + value * dx - VISCOSITY * dxx, jk.evaluate(u, edge) - known

    return jk.KernelFunction(jk.RBF([1 / 3, 1 / 20]), centers), equations, known


def cole_hopf(X):
    """Burgers' u at rows (t, x), by Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(80)
    angle = np.pi * (X[:, 1:] - np.sqrt(4 * VISCOSITY * X[:, :1]) * nodes)
    heat = weights * np.exp(-np.cos(angle) / (2 * np.pi * VISCOSITY))
    return -(np.sin(angle) * heat).sum(1) / heat.sum(1)


def logistic(t, r, K):
    return K / (1 + (K / 0.1 - 1) * np.exp(-r * t))


def logistic_problem(seed=0, n=30, kernel=jk.RBF(2.0)):
    """u′ = ru(1 − u/K) from u(0) = 0.1, with r and K unknown. `args` is 30 noisy values of u."""
    seen, times = np.linspace(0, 10, 31)[1:], np.linspace(0, 10, n)
    y = logistic(seen, 0.8, 2.0) + 0.05 * np.random.default_rng(seed).normal(size=30)

    def misfit(p, y):
        return jnp.sum((jk.evaluate(p["u"], seen) - y) ** 2) / (2 * 0.05**2)

    def law(p, _):
        u, r, K = p["u"], p["r"], p["K"]
        return u(0.0) - 0.1, jax.vmap(lambda t: jax.grad(u)(t) - r * u(t) * (1 - u(t) / K))(times)

    unknowns = {"u": jk.KernelFunction(kernel, np.linspace(-1, 11, n + 10)), "r": 0.5, "K": 1.5}
    return {"unknowns": unknowns, "loss": misfit, "penalty": 1.0, "equalities": law, "args": y}

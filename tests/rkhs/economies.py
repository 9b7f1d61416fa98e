"""Three economies, each stated by its law of motion and solved again by a classical method."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

# Saving, with a limit on borrowing. Income is low or high, and so a policy has two columns.

INCOME, STAYS = np.array([0.5, 1.5]), np.array([[0.8, 0.2], [0.2, 0.8]])


def consumption(saving, a):
    return 0.02 * a + INCOME - saving(a)


def saving_problem(n, kernel=jk.Matern32(5.0)):
    """a′ ≥ 0 is complementary to 1 − 0.96·1.02·E(c′/c)⁻² ≥ 0. The unknown is a′ − a."""
    assets = 15 * np.linspace(0, 1, n) ** 2

    def limit(saving, _):
        def at(a):
            later = jax.vmap(consumption, (None, 0))(saving, a + saving(a))
            growth = later / consumption(saving, a)[:, None]
            return a + saving(a), 1 - 0.96 * 1.02 * jnp.sum(STAYS * growth**-2, axis=1)

        return jax.vmap(at)(assets)

    mean = jk.ConstantMean(np.zeros(2))
    return {
        "unknowns": jk.KernelFunction(kernel, assets, np.zeros((n, 2)), mean),
        "complementarity": limit,
    }


def saving_reference(a):
    """Consumption of shape (len(a), 2), by the method of endogenous grid points."""
    later = 40 * np.linspace(0, 1, 2000)[:, None] ** 2
    c = 1.02 * later + INCOME

    def at(a, today):
        saved = [np.interp(a[:, 0], column, later[:, 0]) for column in today.T]
        return 1.02 * a + INCOME - np.transpose(saved)

    for _ in range(600):
        today = ((0.96 * 1.02 * c**-2 @ STAYS) ** -0.5 + later - INCOME) / 1.02
        c = at(later, today)
    return at(np.asarray(a)[:, None], today)


# A business cycle. The state is capital and log productivity.

STEADY = (0.36 / (1 / 0.99 - 0.975)) ** (1 / 0.64)
BOX = np.array([0.4 * STEADY, 0.2])


def resources(k, z):
    return jnp.exp(z) * k**0.36 + 0.975 * k


def cycle_problem(side=7, kernel=jk.Matern52(4 * BOX), start=0.0):
    """The Euler equation under utility −1/c, for the change in capital."""
    grid = np.stack(np.meshgrid(*[np.linspace(-0.5, 0.5, side)] * 2), axis=-1).reshape(-1, 2)
    states, (shocks, weights) = BOX * grid + [STEADY, 0], np.polynomial.hermite_e.hermegauss(5)

    def euler(policy, _):
        def at(state):
            k, z = state[0] + policy(state), 0.95 * state[1] + 0.01 * shocks
            later = resources(k, z) - k - jax.vmap(lambda z: policy(jnp.stack([k, z])))(z)
            returns = 0.36 * jnp.exp(z) * k**-0.64 + 0.975
            growth = later / (resources(*state) - k)
            return 0.99 * (weights / weights.sum()) @ (returns * growth**-2) - 1

        return jax.vmap(at)(states)

    policy = jk.KernelFunction(kernel, states, mean=jk.ConstantMean(start))
    return {"unknowns": policy, "equalities": euler}


# A lower bound on the interest rate. The unknowns are the changes in output and in inflation.

DATES = np.arange(41.0)
NATURAL = 0.01 - 0.02 * 0.8**DATES


def paths(u):
    """Output and inflation at t = 0, …, 41. The norm counts a late change for more."""
    changes = jnp.vstack([u["first"], 0.85 ** DATES[:, None] * jk.evaluate(u["changes"], DATES)])
    return jnp.cumsum(changes, axis=0).T


def bound_problem(kernel=jk.Matern12(5.0)):
    """x = x₊ − (i − π₊ − r), π = 0.99π₊ + 0.1x and i = max(0, 0.01 + 1.5π)."""

    def phillips(u, _):
        x, pi = paths(u)
        return pi[:-1] - 0.99 * pi[1:] - 0.1 * x[:-1]

    def bound(u, _):
        x, pi = paths(u)
        rate = jnp.diff(x) + pi[1:] + NATURAL
        return rate, rate - (0.01 + 1.5 * pi[:-1])

    unknowns = {
        "changes": jk.KernelFunction(kernel, DATES, np.zeros((41, 2))),
        "first": np.zeros(2),
    }
    return {"unknowns": unknowns, "equalities": phillips, "complementarity": bound}


def bound_reference():
    """Output, inflation and the rate at t = 0, …, 40, by backward recursion from t = 200."""
    path = [(0.0, 0.0, 0.01)]
    for t in range(200, -1, -1):
        (x, pi, _), natural = path[-1], 0.01 - 0.02 * 0.8**t
        rate = max(0, (0.01 + 1.5 * (1.09 * pi + 0.1 * (x + natural))) / 1.15)
        x -= rate - pi - natural
        path.append((x, 0.99 * pi + 0.1 * x, rate))
    return np.array(path[:-42:-1]).T

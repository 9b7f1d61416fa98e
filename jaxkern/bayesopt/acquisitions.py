"""Rules for where to evaluate next. Each is a function of rows: minus the log of a gain."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.bayesopt.surrogate import Surrogate
from jaxkern.gp.posterior import Posterior
from jaxkern.gp.tools.pathwise import FunctionDraws, sample_functions
from jaxkern.numerics.execution.programs import program

Loss: TypeAlias = Callable[[Float[Array, "m d"]], Float[Array, " m"]]  # a pytree

_SOFT = 1e-3  # the width of the hinge that keeps a gain positive, in standard deviations of y


def log_expected_improvement(mean: Array, std: Array, best: Array) -> Array:
    """log E[max(best − f, 0)] for f ~ N(mean, std²), accurate however far above `best` f lies."""
    z = (best - mean) / std
    near, a = jnp.where(z > -4, z, 0), jnp.where(z > -4, 4, -z)
    direct = jnp.log(norm.pdf(near) + near * norm.cdf(near))
    # Laplace's continued fraction gives Φ(−a) = φ(a)/(a + c), with c = 1/(a + 2/(a + 3/(a + …))).
    # So φ(a) − aΦ(−a) = φ(a)·c/(a + c), in which nothing cancels.
    c = jnp.zeros_like(a)
    for k in range(24, 0, -1):
        c = k / (a + c)
    tail = -0.5 * (a**2 + math.log(2 * math.pi)) + jnp.log(c) - jnp.log(a + c)
    return jnp.log(std) + jnp.where(z > -4, direct, tail)


def _moments(posterior: Posterior, X: Array) -> tuple[Array, Array]:
    mean, variance, _ = posterior._moments(X, False)
    return mean, jnp.maximum(variance, 0) + jnp.finfo(X.dtype).eps


def _expected_improvement(surrogate: Surrogate, X: Array) -> Array:
    mean, variance = _moments(surrogate.posterior, X)
    # The factor 1 − √(noise/total) discounts a point whose evaluation would be mostly noise.
    total = variance + surrogate.noise
    discount = variance / (total + jnp.sqrt(total * surrogate.noise))
    gain = log_expected_improvement(mean, jnp.sqrt(variance), surrogate.best_mean)
    return -gain - jnp.log(discount)


def _below(value: Array, best_mean: Array) -> Array:
    """−log(best − value), which goes on rising smoothly where there is no gain."""
    return -log_expected_improvement(value, jnp.asarray(_SOFT, value.dtype), best_mean)


def _confidence_bound(surrogate: Surrogate, X: Array) -> Array:
    mean, variance = _moments(surrogate.posterior, X)
    return _below(mean - 2 * jnp.sqrt(variance), surrogate.best_mean)


def _one_draw(draws: FunctionDraws, best_mean: Array, X: Array) -> Array:
    return _below(draws.evaluate(X)[0], best_mean)


@program
def _thompson(key: PRNGKeyArray, step: Array, surrogate: Surrogate) -> Loss:
    draws = sample_functions(jax.random.fold_in(key, step), surrogate.posterior, 1)
    return Partial(_one_draw, draws, surrogate.best_mean)


ACQUISITIONS: dict[str, Callable[[PRNGKeyArray, Array, Surrogate], Loss]] = {
    "expected_improvement": lambda key, step, surrogate: Partial(_expected_improvement, surrogate),
    "confidence_bound": lambda key, step, surrogate: Partial(_confidence_bound, surrogate),
    "thompson": _thompson,
}


def _constrained(loss: Loss, any_feasible: Array, constraints: Any, X: Array) -> Array:
    def log_chance(posterior: Posterior, limit: Array) -> Array:
        mean, variance = _moments(posterior, X)
        return norm.logcdf((limit - mean) / jnp.sqrt(variance))

    return jnp.where(any_feasible, loss(X), 0) - jax.vmap(log_chance)(*constraints).sum(axis=0)


def loss_of(acquisition: str, key: PRNGKeyArray, step: Array, surrogate: Surrogate) -> Loss:
    """The gain times the chance that all constraints hold; or until one point is feasible, that
    chance alone (Gelbart et al., 2014)."""
    loss = ACQUISITIONS[acquisition](key, step, surrogate._replace(constraints=None))
    if surrogate.constraints is None:
        return loss
    return Partial(_constrained, loss, surrogate.any_feasible, surrogate.constraints)

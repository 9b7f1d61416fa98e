"""Rules for where to evaluate next. Each makes a function of rows, whose minimum is the choice."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax.scipy.stats import norm
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.bayesopt.surrogate import Surrogate
from jaxkern.gp.pathwise import FunctionDraws, sample_functions
from jaxkern.gp.verbs import predict

Loss: TypeAlias = Callable[[Float[Array, "m d"]], Float[Array, " m"]]  # a pytree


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


def _moments(surrogate: Surrogate, X: Array) -> tuple[Array, Array]:
    prediction = predict(surrogate.posterior, X)
    return prediction.mean, prediction.variance + jnp.finfo(X.dtype).eps


def _expected_improvement(surrogate: Surrogate, X: Array) -> Array:
    model: Any = surrogate.posterior.model
    mean, variance = _moments(surrogate, X)
    # The factor 1 − √(noise/total) discounts a point whose evaluation would be mostly noise.
    total = variance + model.noise_variance
    discount = variance / (total + jnp.sqrt(total * model.noise_variance))
    gain = log_expected_improvement(mean, jnp.sqrt(variance), surrogate.best_mean)
    return -gain - jnp.log(discount)


def _confidence_bound(surrogate: Surrogate, X: Array) -> Array:
    mean, variance = _moments(surrogate, X)
    return mean - 2 * jnp.sqrt(variance) - surrogate.best_mean


def _one_draw(draws: FunctionDraws, best_mean: Array, X: Array) -> Array:
    return draws.evaluate(X)[0] - best_mean


def _thompson(key: PRNGKeyArray, surrogate: Surrogate) -> Loss:
    return Partial(_one_draw, sample_functions(key, surrogate.posterior, 1), surrogate.best_mean)


ACQUISITIONS: dict[str, Callable[[PRNGKeyArray, Surrogate], Loss]] = {
    "expected_improvement": lambda key, surrogate: Partial(_expected_improvement, surrogate),
    "confidence_bound": lambda key, surrogate: Partial(_confidence_bound, surrogate),
    "thompson": _thompson,
}

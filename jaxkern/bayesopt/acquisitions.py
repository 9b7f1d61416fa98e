"""Rules for where to evaluate next. Each makes a function of rows, whose minimum is the choice."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.bayesopt.surrogate import Surrogate
from jaxkern.gp.pathwise import sample_functions
from jaxkern.gp.verbs import predict

Loss: TypeAlias = Callable[[Float[Array, "m d"]], Float[Array, " m"]]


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


def _expected_improvement(key: PRNGKeyArray, surrogate: Surrogate) -> Loss:
    model: Any = surrogate.posterior.model

    def loss(X: Array) -> Array:
        mean, variance = _moments(surrogate, X)
        # The factor 1 − √(noise/total) discounts a point whose evaluation would be mostly noise.
        total = variance + model.noise_variance
        discount = variance / (total + jnp.sqrt(total * model.noise_variance))
        gain = log_expected_improvement(mean, jnp.sqrt(variance), surrogate.best_mean)
        return -gain - jnp.log(discount)

    return loss


def _confidence_bound(key: PRNGKeyArray, surrogate: Surrogate) -> Loss:
    def loss(X: Array) -> Array:
        mean, variance = _moments(surrogate, X)
        return mean - 2 * jnp.sqrt(variance) - surrogate.best_mean

    return loss


def _thompson(key: PRNGKeyArray, surrogate: Surrogate) -> Loss:
    draws = sample_functions(key, surrogate.posterior, 1)
    return lambda X: draws.evaluate(X)[0] - surrogate.best_mean


ACQUISITIONS = {
    "expected_improvement": _expected_improvement,
    "confidence_bound": _confidence_bound,
    "thompson": _thompson,
}

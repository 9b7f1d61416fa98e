"""The mode of log p(y | f) + log N(f; m, K), by Newton's method, with implicit derivatives.

The unknown is a, with f = m + Ka, so that K is never inverted and may be singular. With g and −W
the first two derivatives of log p, the mode has a = g(f), and a Newton step is a regression with
noise variances 1/W: algorithm 3.1 of Rasmussen and Williams (2006).
"""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from jaxkern.host import FALSE
from jaxkern.numerics import status
from jaxkern.numerics.linalg.cholesky import add_diagonal, cholesky
from jaxkern.numerics.optimise import newton
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.status import Report


class LogConcave(Protocol):
    """An elementwise log density in f, whose curvature W has |d log W / df| ≤ 1."""

    def _log_density(self, y: Array, f: Array) -> Array: ...

    def _slope(self, y: Array, f: Array) -> Array: ...

    def _log_curvature(self, f: Array) -> Array: ...

    def _guess(self, y: Array) -> Array: ...


def log_noise(likelihood: LogConcave, f: Array) -> Array:
    """−log W, capped where an observation says too little to change any digit."""
    return -jnp.maximum(likelihood._log_curvature(f), 2 * jnp.log(jnp.finfo(f.dtype).eps))


def _share(likelihood: LogConcave, y: Array, f: Array, a: Array, df: Array, da: Array) -> Array:
    """The best of some shares of a step. One that moves f by at most 1 is sure to gain."""
    longest = jnp.maximum(jnp.max(jnp.abs(df)), 1)
    t = longest ** -jnp.linspace(0, 1, 32, dtype=f.dtype)
    change = likelihood._log_density(y, f + t[:, None] * df) - likelihood._log_density(y, f)
    gain = jnp.sum(change, axis=1) - t * jnp.sum(a * df) - t**2 / 2 * jnp.sum(da * df)
    return t[jnp.argmax(jnp.where(jnp.isnan(gain), -jnp.inf, gain))]


def _newton(
    likelihood: LogConcave, tol: float, max_steps: int, K: Array, m: Array, y: Array
) -> tuple[Array, Report]:
    def look(search: tuple[Array, Array]) -> newton.Look:
        a, is_first = search
        f = m + matmul(K, a)
        # The first step expands around the data, which is near the mode however large the counts.
        u = jnp.where(is_first, likelihood._guess(y), f)
        noise = jnp.exp(log_noise(likelihood, u))
        L = cholesky(add_diagonal(K, noise))
        da = cho_solve((L, True), u - f + noise * (likelihood._slope(y, u) - a))
        df = matmul(K, da)
        residual = jnp.max(jnp.abs(df))
        rounding = jnp.finfo(K.dtype).eps * jnp.max(jnp.sum(jnp.abs(K * a), axis=1) + jnp.abs(f))
        within = ~is_first & (residual <= tol + jnp.minimum(2 * rounding, 0.01))
        trouble = status.first((jnp.isnan(residual), status.NON_FINITE), otherwise=status.RUNNING)
        a += _share(likelihood, y, f, a, df, da) * da
        return newton.Look(a, residual, within, within, trouble, lambda: (a, FALSE))

    zeros = jnp.zeros_like(m)
    return newton.iterate(look, (zeros, jnp.asarray(True)), zeros, max_steps, taken=1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _implicit(
    likelihood: LogConcave, K: Array, m: Array, y: Array, a: Array
) -> tuple[Array, Array]:
    return a, m + matmul(K, a)


@_implicit.defjvp
def _implicit_jvp(likelihood: LogConcave, primals: Any, tangents: Any) -> Any:
    # a = g(f) gives da = dy − W df for a canonical link, and df = dm + dK a + K da.
    (a, f), (dK, dm, dy, _) = _implicit(likelihood, *primals), tangents
    K, noise = primals[0], jnp.exp(log_noise(likelihood, f))
    L = cholesky(add_diagonal(K, noise))
    pulled = cho_solve((L, True), dm + matmul(dK, a) + matmul(K, dy))
    return (a, f), (dy - pulled, noise * pulled)


def find_mode(
    likelihood: LogConcave,
    K: Float[Array, "n n"],
    m: Float[Array, " n"],
    y: Float[Array, " n"],
    tol: float,
    max_steps: int,
) -> tuple[Float[Array, " n"], Float[Array, " n"], Report]:
    """a and f at the mode. It stops when a step moves f by `tol`, beyond the rounding of Ka.

    The report's residual is the largest change in f that Newton last asked for.
    """
    a, report = _newton(likelihood, tol, max_steps, *jax.lax.stop_gradient((K, m, y)))
    return *_implicit(likelihood, K, m, y, a), report

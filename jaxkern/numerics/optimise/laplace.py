"""The mode of log p(y | f) + log N(f; m, K), by Newton's method, with implicit derivatives.

The unknown is a, with f = m + Ka, so that K is never inverted and may be singular. With g and −W
the first two derivatives of log p, the mode has a = g(f), and a Newton step is a regression with
noise variances 1/W: algorithm 3.1 of Rasmussen and Williams (2006).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float

from jaxkern.host import FALSE
from jaxkern.numerics import status
from jaxkern.numerics.linalg.cholesky import add_diagonal, cholesky
from jaxkern.numerics.optimise import newton
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.status import Report


class Terms(NamedTuple):
    """log p(y | f) in each row, which is concave in f. A row that is not `kept` has none."""

    likelihood: Any
    y: Float[Array, " n"]
    kept: Bool[Array, " n"]

    def _each(self, fn: Any, f: Array, otherwise: float) -> Array:
        return jnp.where(self.kept, jax.vmap(fn)(self.y, f), otherwise)

    def values(self, f: Array) -> Array:
        """log p."""
        return self._each(self.likelihood.log_density, f, 0)

    def slopes(self, f: Array) -> Array:
        """g."""
        return self._each(self.likelihood._slope, f, 0)

    def log_noise(self, f: Array, K: Array) -> Array:
        """−log W, capped where an observation says too little to change any digit."""
        variance = jnp.maximum(jax.lax.stop_gradient(jnp.diagonal(K)), 1)
        cap = jnp.log(variance) - 2 * jnp.log(jnp.finfo(f.dtype).eps)
        return jnp.minimum(-self._each(self.likelihood._log_curvature, f, -jnp.inf), cap)


def rounding(K: Array, a: Array, f: Array) -> Float[Array, " n"]:
    """How far rounding can move each entry of f = m + Ka."""
    return jnp.finfo(K.dtype).eps * (jnp.sum(jnp.abs(K * a), axis=1) + jnp.abs(f))


def _share(terms: Terms, f: Array, a: Array, df: Array, da: Array) -> Array:
    """The best of some shares of a step.

    For labels and counts, one that moves f by at most 1 is sure to gain. A sharper likelihood may
    need less, which is taken only where that gains clearly more than rounding.
    """
    longest, here = jnp.maximum(jnp.max(jnp.abs(df)), 1), terms.values(f)
    shorter = np.geomspace(0.5, 1e-6, 16, dtype=f.dtype) / longest
    t = jnp.hstack([longest ** -jnp.linspace(0, 1, 32, dtype=f.dtype), shorter])
    change = jax.vmap(terms.values)(f + t[:, None] * df) - here
    gain = jnp.sum(change, axis=1) - t * jnp.sum(a * df) - t**2 / 2 * jnp.sum(da * df)
    doubt = jnp.finfo(f.dtype).eps ** 0.5 * jnp.sum(1 + jnp.abs(here))
    gain -= jnp.where(np.arange(len(t)) < 32, 0, doubt)
    return t[jnp.argmax(jnp.where(jnp.isnan(gain), -jnp.inf, gain))]


def _newton(tol: float, max_steps: int, terms: Terms, K: Array, m: Array) -> tuple[Array, Report]:
    guess = terms.likelihood._guess(terms.y)
    unit = jnp.minimum(jnp.sqrt(jnp.max(jnp.diagonal(K))), 1)  # for an f in small units

    def look(search: tuple[Array, Array]) -> newton.Look:
        a, is_first = search
        f = m + matmul(K, a)
        # The first step expands around the data, which is near the mode however large the counts.
        u = jnp.where(is_first, guess, f)
        noise = jnp.exp(terms.log_noise(u, K))
        L = cholesky(add_diagonal(K, noise))
        da = cho_solve((L, True), u - f + noise * (terms.slopes(u) - a))
        df = matmul(K, da)
        residual, floor = jnp.max(jnp.abs(df)), 2 * jnp.max(rounding(K, a, f))
        most = 0.01 * jnp.maximum(jnp.sqrt(jnp.min(noise)), 1)
        within = ~is_first & (residual <= tol * unit + jnp.minimum(floor, most))
        trouble = status.first((jnp.isnan(residual), status.NON_FINITE), otherwise=status.RUNNING)
        a += _share(terms, f, a, df, da) * da
        return newton.Look(a, residual, within, within, trouble, lambda: (a, FALSE))

    zeros = jnp.zeros_like(m)
    return newton.iterate(look, (zeros, jnp.asarray(True)), zeros, max_steps, taken=1)


@jax.custom_jvp
def _implicit(terms: Terms, K: Array, m: Array, a: Array) -> tuple[Array, Array]:
    return a, m + matmul(K, a)


@_implicit.defjvp
def _implicit_jvp(primals: Any, tangents: Any) -> Any:
    # a = g(f) gives da = dg − W df, where dg is g's change at a fixed f; and df = dm + dK a + K da.
    (a, f), (terms, K, *_), (d_terms, dK, dm, _) = _implicit(*primals), primals, tangents
    dg = jax.jvp(lambda terms: terms.slopes(f), (terms,), (d_terms,))[1]
    noise = jnp.exp(terms.log_noise(f, K))
    L = cholesky(add_diagonal(K, noise))
    pulled = cho_solve((L, True), dm + matmul(dK, a) + matmul(K, dg))
    return (a, f), (dg - pulled, noise * pulled)


def find_mode(
    terms: Terms, K: Float[Array, "n n"], m: Float[Array, " n"], tol: float, max_steps: int
) -> tuple[Float[Array, " n"], Float[Array, " n"], Report]:
    """a and f at the mode. It stops when a step moves f by `tol`, beyond the rounding of Ka.

    The report's residual is the largest change in f that Newton last asked for.
    """
    a, report = _newton(tol, max_steps, *jax.lax.stop_gradient((terms, K, m)))
    return *_implicit(terms, K, m, a), report

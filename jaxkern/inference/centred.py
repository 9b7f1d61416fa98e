"""Some parts of a sum less their mean over the training rows, from any method's posterior.

With weights w on the state's centres, the part is g(x) = f(x) − w·f(centres). Its variance needs
only the joint covariance of f at x and at the centres, which every state gives.
"""

from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.core.precision import matmul
from jaxkern.inference.base import Conditioned, Inference
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.runtime.tiles import map_rows

_ROWS = 2048  # the most that the variance of a part's level is taken from
_TILE = 512


class Centred(Conditioned):
    """The posterior of g, or with `against` that of g + F̄, where F̄ is the whole sum's mean.

    Attributes:
        part: The posterior of f.
        rows: The centres, or of very many, some that are spread evenly over the values of f.
        weights: Theirs in the mean.
        shift: What the posterior mean gains, for each column of targets.
        against: A state whose mean is the posterior covariance of f(x) with F̄.
        extra: The variance of F̄, less twice its covariance with the mean of f.
    """

    part: Conditioned
    rows: Array
    weights: Float[Array, " r"]
    shift: Float[Array, " p"]
    against: Conditioned | None = None
    extra: Float[Array, ""] | None = None

    @classmethod
    def of(
        cls,
        state: Conditioned,
        whole: Sum,
        part: Kernel,
        indices: tuple[int, ...],
        method: Inference | None,
    ) -> Self:
        """That of `part`, the terms of `whole` at `indices`. Given the `method`, it keeps F̄."""
        X, f = state.centers, state.restricted(whole, indices)
        w, mean = state._averaging(whole, indices), f.moments(part, X)[0]
        shift = -matmul(w, mean)
        level: tuple = ()
        if method is not None:
            everywhere = state._averaging(whole, tuple(range(len(whole.kernels))))
            total = state._against(method, whole, everywhere)
            against = total.restricted(whole, indices)
            own = matmul(everywhere, total.moments(whole, X)[0])
            level = against, (own - 2 * matmul(w, against.moments(part, X)[0]))[0]
            shift += matmul(everywhere, state.moments(whole, X)[0])
        if len(X) > _ROWS and hasattr(state, "noise"):
            order, shares = jnp.argsort(mean[:, 0]), (jnp.arange(_ROWS) + 0.5) / _ROWS
            X = X[order[jnp.searchsorted(jnp.cumsum(w[order]), shares)]]
            w = jnp.full(_ROWS, 1 / _ROWS, w.dtype)
        return cls(state.centers, state.coefficients, state.jitter, f, X, w, shift, *level)

    def _crossed(self, kernel: Kernel, X: Array) -> Any:
        """u, for which the level adds u(x) + u(z) to the covariance."""
        if self.against is None or self.extra is None:
            return jnp.zeros(len(X), self.shift.dtype)
        return self.against.moments(kernel, X)[0][:, 0] + self.extra / 2

    def _centred(self, kernel: Kernel, X: Array) -> Float[Array, "m m"]:
        V, m = self.part.covariance(kernel, jnp.vstack([X, self.rows])), len(X)
        with_level = matmul(V[:, m:], self.weights)
        u = matmul(with_level[m:], self.weights) / 2 - with_level[:m]
        return V[:m, :m] + u + u[:, None]

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        variance = map_rows(lambda rows: jnp.diagonal(self._centred(kernel, rows)), X, _TILE)
        return self.part.moments(kernel, X)[0] + self.shift, variance + 2 * self._crossed(kernel, X)

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        u = self._crossed(kernel, X)
        return self._centred(kernel, X) + u + u[:, None]

    @property
    def converged(self) -> Array:
        return self.part.converged & (self.against or self.part).converged

    def checked_values(self, values: Array) -> Array:
        return self.part.checked_values(values)

    def _weights(self) -> Array:
        raise ValueError(
            "A centred component has no mean_function. Use predict(component, X).mean, or the "
            "component without centered=True, which differs from it by a constant."
        )

    def _explained(self, key: Any, kernel: Kernel, values: Array) -> Array:
        raise ValueError("sample_functions takes no centred component. Use sample.")

"""The posterior of `Vecchia`: the data, and what they say of the low-rank part."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxkern.core.arrays import is_traced
from jaxkern.core.errors import about_precision
from jaxkern.core.parameters import replace
from jaxkern.covariance.matrices import diagonal
from jaxkern.inference.base import NOT_POSITIVE, AtRows, Conditioned, is_informative
from jaxkern.inference.exact import Exact
from jaxkern.inference.trend import Coefficients
from jaxkern.inference.vecchia.joint import Seen, count_colours, joint
from jaxkern.inference.vecchia.landmarks import Basis, parts_of
from jaxkern.inference.vecchia.neighbours import graph
from jaxkern.inference.vecchia.scales import sites_of
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import jitter_cap
from jaxkern.runtime.tiles import take


def informative_rows(kernel: Kernel, X: Array, noise: Array) -> Bool[Array, " n"]:
    """The rows that are no gaps. One with a NaN counts, so that it spoils the result."""
    variance = diagonal(kernel, X)
    return is_informative(variance, noise) | jnp.isnan(variance + noise)


class Neighboured(Conditioned):
    """Its `coefficients` are the targets.

    Attributes:
        scales: Those of the coordinates in which the neighbours are found.
        landmarks: Those of the low-rank part, if there is one.
        weights: The posterior of that part's β.
        kept: For a component, the numbers of its parts among those of `kernel`.
    """

    kernel: Kernel
    noise: Float[Array, " n"]
    method: Any
    scales: Int[Array, " d"] | None = None
    landmarks: Array | None = None
    weights: Coefficients | None = None
    kept: tuple[int, ...] = eqx.field(static=True, default=())

    def restricted(self, kernel: Sum, indices: tuple[int, ...]) -> Self:
        if len(self.kept) == 1 or len(parts_of(self.kernel)) == 1:
            return self
        return replace(self, kept=tuple(self.kept[i] for i in indices) if self.kept else indices)

    def _at(self, kernel: Kernel, X: Array) -> AtRows:
        centers, targets, noise = self.centers, self.coefficients, self.noise + self.jitter
        if self.method._covers(centers):
            return Exact()._condition(self.kernel, centers, targets, noise)._at(kernel, X)
        scales, informative = self.scales, informative_rows(self.kernel, centers, self.noise)
        sites = sites_of(self.kernel, X, scales), sites_of(self.kernel, centers, scales)
        count, u = self.method._size(len(centers)).neighbors, self.weights
        found = graph(*sites, informative, count, "maxmin", count_colours(len(X)), u is not None)
        basis = Basis.of(self.kernel, centers[:0] if self.landmarks is None else self.landmarks)
        if (observed := found.observed).size < len(centers):  # the basis is for those rows alone
            centers, targets, noise = take((centers, targets, noise), observed.ravel())
            places = jnp.arange(observed.size, dtype=observed.dtype).reshape(observed.shape)
            found = found._replace(observed=jnp.where(observed < 0, -1, places))
        seen, p = Seen(centers, basis.at(self.kernel, centers), noise, targets), targets.shape[1]
        f = joint(kernel, X, H := basis.at(kernel, X, self.kept), found, self.kernel, seen)
        if u is None:
            return f.at_rows(p)
        # The low-rank part is a trend whose coefficients have a prior.
        f = f._replace(shift=u.columns(f.shift[:, :p], f.shift[:, p:]))
        whole = u.added_to(f.at_rows(p), H)
        # A `Trend` around this one folds the same number into its key, for draws of its own.
        return whole._replace(sample=lambda key, n: whole.sample(jax.random.fold_in(key, 2), n))

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        return self._at(kernel, X).moments()

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        return self._at(kernel, X).covariance()

    def sample(self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int) -> Array:
        return self._at(kernel, X).sample(key, count)

    def _weights(self) -> Array:
        raise ValueError(
            "Under Vecchia the posterior mean is no sum of kernels, so it has no mean_function. "
            "Use predict(posterior, X).mean, which jax.grad can differentiate."
        )

    def checked_values(self, values: Array) -> Array:
        if not is_traced(values) and np.isnan(np.asarray(values)).any():
            raise ValueError(about_precision(NOT_POSITIVE.format(cap=jitter_cap(values.dtype))))
        return values

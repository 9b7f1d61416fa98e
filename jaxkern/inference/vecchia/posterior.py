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
from jaxkern.inference.vecchia.joint import Joint, NewRows, Seen, count_colours, with_marginals
from jaxkern.inference.vecchia.landmarks import Basis, parts_of
from jaxkern.inference.vecchia.neighbours import graph, nearby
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
        new, sites = sites_of(self.kernel, X, scales), sites_of(self.kernel, centers, scales)
        search, u = self.method._search(self.kernel, centers), self.weights
        observed = nearby(new, sites, informative, search, u is not None)
        closest, p = sites[observed[:, 0]], targets.shape[1]
        basis = Basis.of(self.kernel, centers[:0] if self.landmarks is None else self.landmarks)
        if observed.size < len(centers):  # the basis is for those rows alone
            centers, targets, noise = take((centers, targets, noise), observed.ravel())
            places = jnp.arange(observed.size, dtype=observed.dtype).reshape(observed.shape)
            observed = jnp.where(observed < 0, -1, places)
        seen = Seen(centers, basis.at(self.kernel, centers), noise, targets)
        rows = NewRows(kernel, X, H := basis.at(kernel, X, self.kept), observed, self.kernel, seen)

        def joint() -> Joint:
            in_order = search._replace(ordering="maxmin")
            return rows.joint(graph(new, closest, in_order, count_colours(len(X))))

        def columns(mean: Array) -> Array:
            return mean if u is None else u.columns(mean[:, :p], mean[:, p:])

        if len(search.stretches) == 1:
            f = (found := joint())._replace(shift=columns(found.shift)).at_rows(p)
        else:
            mean, std = rows.alone()
            f = with_marginals(joint, columns(mean), std, p)
        if u is None:
            return f
        whole = u.added_to(f, H)  # the low-rank part is a trend whose coefficients have a prior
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

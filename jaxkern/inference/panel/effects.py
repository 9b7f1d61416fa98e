"""Random intercepts and slopes: each group is a Bayesian linear regression on a few columns.

With f = Φu in a group and u standard normal, u has the precision I + ΦᵀN⁻¹Φ. That is a sum over
the rows, so the time is linear in them, however large a group is. It equals `blocks.py`.
"""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.core.errors import unless
from jaxkern.core.parameters import replace
from jaxkern.core.precision import matmul
from jaxkern.inference.base import Conditioned, Smoother
from jaxkern.inference.panel.groups import Within, inverse_roots, labels_at, look_up, parts_of
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.dot_product import Constant, Linear
from jaxkern.kernels.grouped import Grouped
from jaxkern.optimise.implicit import best_choice

_MOST = 16  # effects in a group


def _basis(kernel: Kernel, X: Array) -> tuple[Float[Array, "n r"], Float[Array, " r"]] | None:
    """Φ, as columns and their scales. The scales' gradient then costs nothing for each row."""
    columns, scales = [], []
    for grouped, rows, outer in kernel._terms(X):
        if type(grouped) is not Grouped:
            return None
        for term, own, inner in grouped.kernel._terms(grouped._map(rows)):
            if type(term) not in (Constant, Linear):
                return None
            ones = grouped._labels(rows)[1][:, None]
            columns.append(ones if type(term) is Constant else ones * own)
            scales += [jnp.sqrt(outer * inner * term.variance)] * columns[-1].shape[1]
    return jnp.hstack(columns), jnp.stack(scales)


def owners_of(kernel: Kernel, X: Array) -> tuple[int, ...]:
    """For each column of Φ, the part of the sum that it is from. Empty if there is no small Φ."""
    shapes = jax.eval_shape(lambda k, X: [_basis(part, X) for part in parts_of(k)], kernel, X)
    if None in shapes:
        return ()
    owners = tuple(i for i, (_, scales) in enumerate(shapes) for _ in range(scales.size))
    return owners if len(owners) <= _MOST else ()


def _times(A: Float[Array, "g a r"], B: Float[Array, "g r b"]) -> Float[Array, "g a b"]:
    """A @ B as one loop, where a product for each group would be a call for each."""
    return sum(
        (A[:, :, i, None] * B[:, None, i] for i in range(B.shape[1])), jnp.zeros((), A.dtype)
    )


def _as_it_is(found: Array) -> Array:
    return found


class Effects(Conditioned):
    """In each group, u is N(values, root·rootᵀ). A new group keeps its prior."""

    labels: Float[Array, " g"]
    values: Float[Array, "g r p"]
    root: Float[Array, "g r r"]
    column: int = eqx.field(static=True)
    owners: tuple[int, ...] = eqx.field(static=True)  # −1 for what a component leaves out

    def restricted(self, kernel: Sum, indices: tuple[int, ...]) -> Self:
        return replace(
            self, owners=tuple(indices.index(i) if i in indices else -1 for i in self.owners)
        )

    def _rows(self, kernel: Kernel, X: Array) -> tuple[Float[Array, "m p"], Float[Array, "m r"]]:
        """The mean, and the rows whose products within a group are the covariance."""
        basis = jnp.zeros((len(X), 1, len(self.owners)), self.root.dtype)
        kept = np.flatnonzero(np.array(self.owners) >= 0)
        basis = basis.at[:, 0, kept].set(jnp.multiply(*_basis(kernel, X)))  # type: ignore[misc]
        groups, is_known = look_up(self.labels, X[:, self.column])
        mean, spread = (_times(basis, each[groups])[:, 0] for each in (self.values, self.root))
        return is_known[:, None] * mean, jnp.where(is_known[:, None], spread, basis[:, 0])

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        mean, spread = self._rows(kernel, X)
        return mean, jnp.sum(spread**2, axis=1)

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        spread, labels = self._rows(kernel, X)[1], X[:, self.column]
        return (labels[:, None] == labels) * matmul(spread, spread.T)


def by_effects(
    kernel: Kernel,
    X: Array,
    noise: Float[Array, " n"],
    column: int,
    firsts: Int[Array, " g"],
    groups: Int[Array, " n"],
) -> Within:
    """The factorisation, given the result of `numbered`."""
    columns, scales = _basis(kernel, X)  # type: ignore[misc]
    basis, weights = (columns * scales)[:, None], 1 / noise[:, None]

    def summed(B: Float[Array, "n k"]) -> Float[Array, "g r k"]:
        """ΦᵀB."""
        sums = jax.ops.segment_sum(columns[..., None] * B[:, None], groups, len(firsts))
        return scales[:, None] * sums

    eye = np.eye(basis.shape[2], dtype=noise.dtype)
    root = unless(groups[0] < 0, inverse_roots(eye + summed(weights * columns) * scales))

    def values(B: Array) -> Array:
        return _times(root, _times(root.mT, summed(weights * B)))

    def solve(B: Array) -> tuple[Array, Array]:
        mean = _times(basis, values(B)[groups])[:, 0]
        return mean, (B - mean) / noise[:, None]

    def products(B: Array) -> tuple[Array, Array]:
        # The least over u of (B − Φu)ᵀN⁻¹(B − Φu) + uᵀu, whose slope need not follow Φu.
        effects = best_choice(scales[:, None] * values(B), solve=_as_it_is)
        u = (effects / jnp.where(scales > 0, scales, 1)[:, None]).reshape(-1, B.shape[1])
        errors = B - _times(columns[:, None], effects[groups])[:, 0]
        return matmul(errors.T, weights * errors) + matmul(u.T, u), log_det()

    def variance() -> Array:
        return jnp.sum(_times(basis, root[groups])[:, 0] ** 2, axis=1)

    def log_det() -> Array:
        return -2 * jnp.sum(jnp.log(jnp.diagonal(root, axis1=1, axis2=2)))

    def condition(B: Array) -> Effects:
        found = labels_at(X, column, firsts), values(B), root, column, owners_of(kernel, X)
        return Effects(X, solve(B)[1], jnp.zeros((), B.dtype), *found)

    smoother = Smoother(solve, variance, log_det)
    return Within(lambda: smoother, products, lambda: (1 - variance() / noise) / noise, condition)

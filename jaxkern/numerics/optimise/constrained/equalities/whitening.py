"""A preconditioner for CCᵀ + δ, from products of C with random vectors.

CCᵀ is the covariance of those products. The rows come in arrays, such as one equation at each time
in each country, and that covariance is nearly diagonal in a basis for each axis (the eigenvalue-
corrected Kronecker factors of George et al., 2018). The bases resolve the smoothness along time,
which is what makes C ill-conditioned; conjugate gradients deal with the coupling between arrays.
"""

import functools
import math
from collections import Counter
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.host import namespace

Shapes = tuple[tuple[int, ...], ...]


@functools.lru_cache(maxsize=32)
def _tables(shapes: Shapes) -> list[Int[np.ndarray, "points columns"]]:
    """The rows' numbers, with the arrays that share an axis side by side along it."""
    rows_along = Counter[int]()
    for shape in shapes:
        rows_along.update(dict.fromkeys(set(shape) - {1}, math.prod(shape)))
    tables, start = dict[int, list[np.ndarray]](), 0
    for shape in filter(math.prod, shapes):
        numbers = start + np.arange(math.prod(shape)).reshape(shape or 1)
        axis = np.argmax([rows_along[side] for side in numbers.shape])
        table = np.moveaxis(numbers, axis, 0).reshape(numbers.shape[axis], -1)
        tables.setdefault(len(table), []).append(table)
        start += numbers.size
    return list(map(np.hstack, tables.values()))


def samples_needed(shapes: Shapes) -> int:
    """Enough products for each variance, and for twice as many vectors along an axis as it is long.

    An error in the smallest variances costs steps of conjugate gradients, which outweigh the
    products up to about 200 of them.
    """
    return 180 + max(2 * max(table.shape) // min(table.shape) for table in _tables(shapes))


def _basis(Y: Float[Array, "side p"]) -> Float[Array, "side r"]:
    xp = namespace(Y)
    Y = xp.where(xp.isfinite(Y), Y, 0)
    return xp.linalg.eigh(Y @ Y.T)[1] if len(Y) <= Y.shape[1] else xp.linalg.qr(Y)[0]


class _Block(NamedTuple):
    ratios: Float[Array, "points columns"]
    U: Float[Array, "points r"]
    V: Float[Array, "columns s"]
    variances: Float[Array, "r s"]

    @classmethod
    def of(cls, Y: Float[Array, "p points columns"], rows: Array, shift: Array) -> "_Block":
        # The columns are most alike in the equations' own units, each up to one factor.
        xp = namespace(Y, rows)
        ratios = rows / xp.exp(xp.log(rows).mean(axis=0))
        Y = Y * ratios
        U = _basis(Y.swapaxes(0, 1).reshape(Y.shape[1], -1))
        Y = U.T @ Y
        # The rough components, which are small, have as much say as the smooth ones.
        even = Y / ((Y**2).mean(axis=(0, 2))[:, None] + shift) ** 0.5
        V = _basis(even.reshape(-1, Y.shape[2]).T)
        shifts = shift * ((U**2).T @ ratios**2 @ V**2)
        return cls(ratios, U, V, ((Y @ V) ** 2).mean(axis=0) + shifts)

    def solve(self, R: Float[Array, "points columns"]) -> Float[Array, "points columns"]:
        """Outside a basis that is too short for its axis, the least variance stands in."""
        ratios, U, V, variances = self
        R, rest = ratios * R, 0 if variances.size == R.size else 1 / variances.min()
        return ratios * (U @ (U.T @ R @ V * (1 / variances - rest)) @ V.T + rest * R)


class Whitening(eqx.Module):
    """The estimate of CCᵀ + δ, in a block for each table of rows."""

    blocks: list[_Block]
    shapes: Shapes = eqx.field(static=True)

    def __init__(self, samples: Float[Array, "p m"], rows: Array, shift: Array, shapes: Shapes):
        """From C times p standard normal vectors, the scales of its rows, and δ."""
        self.blocks = [
            _Block.of(samples[:, table], rows[table], shift) for table in _tables(shapes)
        ]
        self.shapes = shapes

    def solve(self, v: Float[Array, " m"]) -> Float[Array, " m"]:
        """About (CCᵀ + δ)⁻¹v."""
        tables = _tables(self.shapes)
        parts = [
            block.solve(v[table]).ravel() for block, table in zip(self.blocks, tables, strict=True)
        ]
        return namespace(v).concatenate(parts)[np.argsort(np.concatenate(tables, axis=None))]

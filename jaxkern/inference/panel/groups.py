"""Which rows make up each group, and what a factorisation of the groups provides.

A program's shapes are fixed, so the groups go into a few classes, in each of which all are padded
to one size. The host finds the members. −1 marks a missing one.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.core.inputs import float_dtype
from jaxkern.inference.base import Conditioned, Smoother
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import cholesky, inverse_root

Sizes: TypeAlias = tuple[tuple[int, int], ...]
"""For each class, from the largest down: its number of groups, and their size."""

_CHEAP = 2**18  # entries of padding, which cost less than compiling a further class
_TINY = 4  # the side up to which a call of LAPACK costs far more than its arithmetic


class Within(NamedTuple):
    """A factorisation of D, the groups' own covariance plus the noise.

    Attributes:
        smoother: Computes the regression with this covariance alone.
        products: For columns of targets B, BᵀD⁻¹B; and the smoother's log det, with a
            cheaper gradient.
        precision: Computes the diagonal of D⁻¹.
        condition: Its posterior, for columns of targets.
    """

    smoother: Callable[[], Smoother]
    products: Callable[[Float[Array, "n k"]], tuple[Float[Array, "k k"], Float[Array, ""]]]
    precision: Callable[[], Float[Array, " n"]]
    condition: Callable[[Float[Array, "n k"]], Conditioned]


def parts_of(kernel: Kernel) -> tuple[Kernel, ...]:
    """Those of a sum, or the kernel itself."""
    return kernel.kernels if isinstance(kernel, Sum) else (kernel,)


def sizes_of(labels: np.ndarray) -> Sizes:
    """Classes in which padding at most doubles a group's side, or costs little in all."""
    sides, classes = -np.sort(-np.unique_counts(labels).counts), []
    cheap = max(_CHEAP, int(sides @ sides))
    while len(sides):
        count = len(sides) if len(sides) * sides[0] ** 2 <= cheap else np.sum(2 * sides > sides[0])
        classes.append((int(count), int(sides[0])))
        sides = sides[count:]
    return tuple(classes)


def _filled(values: np.ndarray, length: int) -> np.ndarray:
    return np.pad(values, [(0, length - len(values)), (0, 0)][: values.ndim], constant_values=-1)


def numbered(labels: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """A row of each of `count` groups, by label; and each row's group, or −1 if there are more."""
    _, firsts, groups = np.unique(labels, return_index=True, return_inverse=True)
    return _filled(firsts[:count], count), np.where(len(firsts) <= count, groups, -1)


def in_classes(labels: np.ndarray, sizes: Sizes) -> tuple[np.ndarray, ...]:
    """Each class's members, by label; and each row's place among those, or −1 if it has none."""
    order = np.argsort(labels, kind="stable")
    _, starts, sides = np.unique(labels[order], return_index=True, return_counts=True)
    ranked, classes = np.argsort(-sides, kind="stable"), []
    for count, size in sizes:
        groups, ranked = np.sort(ranked[:count])[:, None], ranked[count:]
        rows = order.take(starts[groups] + np.arange(size), mode="clip")
        classes.append(_filled(np.where(np.arange(size) < sides[groups], rows, -1), count))
    places, members = np.full(len(labels) + 1, -1), np.concatenate(classes, axis=None)
    places[members] = np.arange(len(members))
    return *classes, places[:-1]


def labels_at(X: Array, column: int, firsts: Int[Array, " g"]) -> Float[Array, " g"]:
    """The rising labels of the groups with these rows."""
    return jnp.where(firsts >= 0, jax.lax.stop_gradient(X)[firsts, column], jnp.inf).astype(
        float_dtype(X)
    )


def look_up(
    labels: Float[Array, " g"], wanted: Array
) -> tuple[Int[Array, " m"], Bool[Array, " m"]]:
    """The group with each label, and whether there is one."""
    groups = jnp.minimum(jnp.searchsorted(labels, wanted.astype(labels.dtype)), len(labels) - 1)
    return groups, labels[groups] == wanted


def inverse_roots(M: Float[Array, "g b b"]) -> Float[Array, "g b b"]:
    """For each matrix, the upper triangular U with M⁻¹ = UUᵀ; NaN unless it is positive."""
    if (b := M.shape[1]) > _TINY:
        return jax.vmap(lambda one: inverse_root(cholesky(one)))(M)
    # The rows of L and of its inverse, with an array for each entry.
    L, W = dict[tuple[int, int], Array](), dict[tuple[int, int], Array]()
    for i in range(b):
        for j in range(i):
            L[i, j] = (M[:, i, j] - sum(L[i, k] * L[j, k] for k in range(j))) * W[j, j]
        W[i, i] = jax.lax.rsqrt(M[:, i, i] - sum(L[i, k] ** 2 for k in range(i)))
        for j in range(i):
            W[i, j] = -W[i, i] * sum(L[i, k] * W[k, j] for k in range(j, i))
    zeros = jnp.zeros_like(M[:, 0, 0])
    return jnp.stack([W.get((i, j), zeros) for j in range(b) for i in range(b)], 1).reshape(M.shape)

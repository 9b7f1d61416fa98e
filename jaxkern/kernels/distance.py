"""Scaled squared distances between two sets of rows, exact in value and cheap in derivative."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxkern.core.precision import matmul
from jaxkern.runtime.tiles import on_cpu


def _by_columns(X: Array, Z: Array, scale: Array) -> Array:
    def add(total: Array, column: tuple[Array, Array, Array]) -> tuple[Array, None]:
        x, z, s = column
        return total + ((x[:, None] - z) * s) ** 2, None

    # XLA vectorises this loop on a CPU, where it runs four times faster than a reduction over d.
    zeros = jnp.zeros_like(X[:, :1] - Z[:, 0])
    return jax.lax.scan(add, zeros, (X.T, Z.T, scale), unroll=4 if on_cpu() else 32)[0]


def _by_differences(X: Array, Z: Array, scale: Array) -> Array:
    return jnp.sum(((X[:, None] - Z) * scale) ** 2, axis=-1)


def _by_products(X: Array, Z: Array, scale: Array) -> Array:
    centre = jax.lax.stop_gradient(jnp.mean(Z, axis=0))
    X, Z, w = X - centre, Z - centre, scale**2
    left = [-2 * w * X, jnp.broadcast_to(w, X.shape), jnp.sum(w * X**2, axis=1, keepdims=True)]
    right = [Z, Z**2, jnp.ones_like(Z[:, :1])]
    return matmul(jnp.hstack(left), jnp.hstack(right).T)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def squared_distances(
    X: Float[Array, "n d"], Z: Float[Array, "m d"], scale: Float[Array, " d"], smooth: bool
) -> Float[Array, "n m"]:
    """‖(xᵢ − zⱼ)·scale‖², from differences, so that an offset in the inputs costs no digits.

    Derivatives in float64 use a matrix product of centred inputs, whose absolute error is
    ε·(spread·scale)². That is harmless only if the function of this distance is `smooth`: its
    slope must be bounded at zero. Otherwise they use differences too.
    """
    return _by_columns(X, Z, scale)


def _few_columns_tangent(primals: Any, tangents: Any) -> Array:
    """The tangent by hand. Its transpose has one plain sum for each entry of the scale."""
    (X, Z, scale), (dX, dZ, dscale) = primals, tangents
    # XLA's sums are slow on an array that has an axis of length one.
    left, right = (0, 0) if len(X) == len(Z) == 1 else (np.s_[:, None], np.s_[:])
    terms = []
    for j in range(len(scale)):
        difference = X[:, j][left] - Z[:, j][right]
        slope = 2 * difference * scale[j]
        if not isinstance(dscale, SymbolicZero):
            terms.append(slope * difference * dscale[j])
        if not isinstance(dX, SymbolicZero):
            terms.append(slope * scale[j] * dX[:, j][left])
        if not isinstance(dZ, SymbolicZero):
            terms.append(-slope * scale[j] * dZ[:, j][right])
    return functools.reduce(jnp.add, terms).reshape(len(X), len(Z))


def _squared_distances_jvp(smooth: bool, primals: Any, tangents: Any) -> Any:
    X, Z, scale = primals
    if X.shape[1] <= 3:
        return squared_distances(X, Z, scale, smooth), _few_columns_tangent(primals, tangents)
    if smooth and X.dtype == jnp.float64:
        form = _by_products
    else:
        form = jax.checkpoint(_by_differences, prevent_cse=False)
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

    def distances(moved: dict[int, Array]) -> Array:
        return form(*(moved.get(i, primal) for i, primal in enumerate(primals)))

    tangent = jax.jvp(distances, ({i: primals[i] for i in moving},), (moving,))[1]
    return squared_distances(X, Z, scale, smooth), tangent


squared_distances.defjvp(_squared_distances_jvp, symbolic_zeros=True)

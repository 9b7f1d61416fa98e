"""What a user's linear operator takes of f, as weights on f's derivatives at some points.

The operator is traced once, on an unknown f. So no code of it is kept: it reads its globals at that
moment, its coefficients may be traced, and a saved file needs nothing but arrays.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxkern.observe.functionals import Terms
from jaxkern.runtime.jaxprs import is_linear
from jaxkern.runtime.unknown import on_unknown, run_operator


def _as_terms(points: Float[Array, "s d"], weights: Array, order: int) -> Terms:
    """One row's Σ W[i, …, j] ∂ᵢ…∂ⱼ f, in which the last sum is a derivative along W[i, …, :]."""
    s, d = points.shape
    if order == 0:
        return Terms(jnp.ones(s, points.dtype), weights.reshape(s), points[:, None])
    axes = np.array(list(itertools.product(range(d), repeat=order - 1)), int)
    parts = points[:, None, None], np.eye(d, dtype=points.dtype)[axes], weights.reshape(s, -1, 1, d)
    vectors = [jnp.broadcast_to(part, (s, len(axes), *part.shape[-2:])) for part in parts]
    ones = jnp.ones(s * len(axes), points.dtype)
    return Terms(ones, ones, jnp.concatenate(vectors, axis=2).reshape(-1, order + 1, d))


def terms_of(
    operator: Callable[..., Any], X: Float[Array, "n d"]
) -> tuple[dict[int, Terms], Array]:
    """The operator's terms at each row, and its value for f = 0, which should be zero."""
    closed = on_unknown(operator, jax.ShapeDtypeStruct(X.shape[1:], X.dtype))

    def one(x: Array) -> tuple[dict[int, Terms], Array]:
        offset, sites, zeros = run_operator(closed, x, None)
        flat, unravel = ravel_pytree(zeros)
        if not zeros or not is_linear(lambda v: run_operator(closed, x, unravel(v))[0], flat):
            raise ValueError(
                "operator is not linear in f. Observe its linear parts, such as f and its "
                "Laplacian, and combine them in the constraints of min_norm."
            )
        found: dict[int, list[Terms]] = {}
        for (site, order), W in jax.grad(lambda given: run_operator(closed, x, given)[0])(
            zeros
        ).items():
            points = jnp.asarray(sites[site]).reshape(-1, len(x))
            found.setdefault(order, []).append(_as_terms(points, W, order))
        join = lambda *parts: jnp.concatenate(parts)  # noqa: E731
        return {order: jax.tree.map(join, *parts) for order, parts in found.items()}, offset

    with jax.default_matmul_precision("highest"):
        return jax.jit(jax.vmap(one))(X)

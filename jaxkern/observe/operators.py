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
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching
from jaxtyping import Array, Float

from jaxkern.observe.functionals import Terms
from jaxkern.runtime.jaxprs import interpret, is_affine, plainly

# The derivatives of the unknown f of some order, at points (*batch, d): shape (*batch, d, …, d).
_unknown = Primitive("unknown")


@_unknown.def_abstract_eval
def _shape(points: Any, *, order: int) -> Any:
    return jax.core.ShapedArray(points.shape[:-1] + points.shape[-1:] * order, points.dtype)


def _tangent(change: Array, points: Array, *, order: int) -> Array:
    change = jnp.expand_dims(change, range(points.ndim - 1, points.ndim - 1 + order))
    return jnp.sum(_unknown.bind(points, order=order + 1) * change, axis=-1)


def _batched(operands: Any, axes: Any, *, order: int) -> tuple[Array, int]:
    return _unknown.bind(jnp.moveaxis(operands[0], axes[0], 0), order=order), 0


ad.defjvp(_unknown, _tangent)
batching.primitive_batchers[_unknown] = _batched


def _traced(operator: Callable[..., Any], x: jax.ShapeDtypeStruct) -> Any:
    def f(point: Any) -> Array:
        point = jnp.asarray(point, x.dtype)
        if (point.shape or (1,)) != x.shape:
            raise ValueError(
                f"operator called f on shape {point.shape}, but f takes one point, of shape "
                f"{x.shape}. For many, use jax.vmap."
            )
        return _unknown.bind(point if point.ndim else point[None], order=0)

    def scalar(x: Array) -> Array:
        if (value := jnp.asarray(operator(f, x), x.dtype)).size != 1:
            raise ValueError(
                f"operator returned shape {value.shape}, but must return a scalar. For several "
                "operators, use stack."
            )
        return value.reshape(())

    return jax.make_jaxpr(scalar)(x)


def _run(closed: Any, x: Array, supplied: dict | None) -> tuple[Array, list[Array], dict]:
    """The operator's value if f has the `supplied` derivatives, and where it asks for which.

    They are keyed by the number of the point and their order. By default they are zero.
    """
    sites: list[Array] = []
    asked = {}

    def rule(equation: Any, operands: list[Any]) -> list[Any]:
        if equation.primitive is not _unknown:
            if "unknown[order" in str(equation.params):
                raise ValueError(
                    f"operator calls f inside {equation.primitive.name}, where its terms cannot "
                    "be counted. Use a Python loop, jax.vmap or jnp.where."
                )
            return plainly(equation, operands)
        (points,), kind = operands, equation.outvars[0].aval
        if not any(site is points for site in sites):
            sites.append(points)
        key = [site is points for site in sites].index(True), equation.params["order"]
        asked[key] = jnp.zeros(kind.shape, kind.dtype)
        # The product shows in the trace if the point depends on f, which is not linear.
        return [(supplied or asked)[key] * (1 + 0 * jnp.sum(points))]

    return interpret(closed, [x], rule)[0], sites, asked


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
    closed = _traced(operator, jax.ShapeDtypeStruct(X.shape[1:], X.dtype))

    def one(x: Array) -> tuple[dict[int, Terms], Array]:
        offset, sites, zeros = _run(closed, x, None)
        flat, unravel = ravel_pytree(zeros)
        if not zeros or not is_affine(lambda v: _run(closed, x, unravel(v))[0], flat):
            raise ValueError(
                "operator is not linear in f. Observe its linear parts, such as f and its "
                "Laplacian, and combine them in the constraints of min_norm."
            )
        found: dict[int, list[Terms]] = {}
        for (site, order), W in jax.grad(lambda given: _run(closed, x, given)[0])(zeros).items():
            points = jnp.asarray(sites[site]).reshape(-1, len(x))
            found.setdefault(order, []).append(_as_terms(points, W, order))
        join = lambda *parts: jnp.concatenate(parts)  # noqa: E731
        return {order: jax.tree.map(join, *parts) for order, parts in found.items()}, offset

    with jax.default_matmul_precision("highest"):
        return jax.jit(jax.vmap(one))(X)

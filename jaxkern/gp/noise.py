"""Gaussian noise: one variance, one for each group of a stack, or a function of the point."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import is_traced, namespace, to_host
from jaxkern.core.columns import is_missing
from jaxkern.core.inputs import as_array, as_nonnegative, float_dtype, require
from jaxkern.core.parameters import Role, amount, cast, declare
from jaxkern.observe.functionals import INTEGRAL, Rows, points_of, sizes_of, slots_of
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import on_rows


def noise_field() -> Any:
    """A model's `noise_variance`."""
    role = Role(positive=True, units="y2", max_ndim=1, may_be_zero=True, may_be_function=True)
    return declare(role, default=1.0)


def noise_function(noise: Any, X: Rows, outputs: int) -> Float[Array, "n outputs"]:
    """A callable noise variance at each row's point, with NaN where it is negative."""
    values = jax.vmap(lambda x: jnp.asarray(noise(x), float_dtype(X)))(points_of(X))
    if values.shape[1:] not in ((), (1,), (outputs,)):
        raise ValueError(
            f"noise_variance returned shape {values.shape[1:]} for one point, but must return a "
            f"scalar{f', or shape ({outputs},)' if outputs > 1 else ''}."
        )
    values = values * jnp.where(values >= 0, 1, jnp.nan).astype(values.dtype)
    return jnp.broadcast_to(values.reshape(len(X), -1), (len(X), outputs))


@program
def _on_rows(noise: Any, X: Array, *, outputs: int) -> Array:
    return noise_function(cast(noise, float_dtype(X)), X, outputs)


def check_function(noise: Any, X: Rows, outputs: int) -> Any:
    """The values of a pinned noise function. Negative ones, and integrals, are refused."""
    if INTEGRAL in slots_of(X):
        raise ValueError(
            "noise_variance is a function of one point, but X holds integrals, which have none. "
            "Give a noise variance for each group, or y_variance for each row."
        )
    values = on_rows(_on_rows, noise, to_host(points_of(X)), outputs=outputs)
    rule = "a variance: zero or positive, and finite"
    require(values[:, 0] if outputs == 1 else values, np.isfinite, "noise_variance(x)", rule)
    return values


def by_group(noise: Any, X: Rows) -> Any:
    """A scalar as it is, or a vector's value for each row."""
    if np.ndim(noise) == 0:
        return amount(noise)
    if len(noise) != len(sizes := sizes_of(X)):
        raise ValueError(
            f"noise_variance has shape {noise.shape}, a value for each group, but the rows are "
            f"{len(sizes)} group(s), of sizes {sizes}. Give observe.stack as many groups. Known "
            "noise for each row goes to the verbs, as y_variance."
        )
    return noise[np.repeat(np.arange(len(sizes)), sizes)]


def group_variances(X: Rows, y: Float[Array, "n p"], where: Any) -> Float[Array, " groups"]:
    """The variance of the kept targets in each group."""
    kept = np.ones((len(y), 1), y.dtype) if where is None else where[:, None].astype(y.dtype)
    xp, found = namespace(y, kept), []
    for start, end in itertools.pairwise(itertools.accumulate(sizes_of(X), initial=0)):
        weights = kept[start:end] / xp.maximum(kept[start:end].sum(), 1)
        found.append(
            (weights * (y[start:end] - (weights * y[start:end]).sum(0)) ** 2).sum(0).mean()
        )
    return xp.stack(found)


def as_known_noise(y_variance: Any, shapes: list[tuple[int, ...]], dtype: Any) -> Array | None:
    """A user's `y_variance`, which is a scalar or has one of these shapes."""
    if y_variance is None:
        return None
    y_variance = as_nonnegative(y_variance, "y_variance", dtype)
    if y_variance.shape not in ((), *shapes):
        raise ValueError(
            f"y_variance has shape {y_variance.shape}, but must be a scalar or have one value for "
            f"each row: shape {shapes[0]}."
        )
    return y_variance


def zero_in_gaps(y_variance: Any, where: Any) -> Any:
    """A user's `y_variance`, with zero for what is missing in rows that `where` leaves out."""
    y_variance = as_array(y_variance, "y_variance")
    if y_variance.shape[: where.ndim] != where.shape:
        return y_variance
    is_known = not is_traced(y_variance, where)
    xp, values = (np, np.asarray(y_variance)) if is_known else (jnp, y_variance)
    missing = np.vectorize(is_missing)(values) if values.dtype == object else ~xp.isfinite(values)
    return xp.where(missing.T & ~xp.asarray(where).T, 0, values.T).T

"""The one input check: whatever users hold becomes a finite array of a known shape."""

import numbers
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxkern.core.arrays import is_traced
from jaxkern.core.columns import first_odd
from jaxkern.core.frames import is_frame, plain_values, without_labels

_KINDS = {"U": "text", "S": "text", "T": "text", "M": "dates", "m": "durations"}
_KINDS |= {"c": "complex numbers", "V": "records"}
_MEND = (
    "Convert it to real numbers, and drop or fill missing values. Dates are taken as inputs, and "
    "text as the categories of a column in a frame of inputs."
)


def float_dtype(X: Any = None) -> np.dtype:
    """The precision to work in: that of `X` if it holds floats, otherwise JAX's default."""
    if X is None or not jnp.issubdtype(X.dtype, jnp.floating):
        return jax.dtypes.canonicalize_dtype(np.float64)
    return jax.dtypes.canonicalize_dtype(np.float64 if X.dtype.itemsize > 4 else np.float32)


def concrete(array: Any) -> np.ndarray | None:
    """The values that this process can see, or None when they are traced."""
    if is_traced(array):
        return None
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return np.concatenate([np.atleast_1d(shard.data) for shard in array.addressable_shards])
    return np.asarray(array)


def _place(index: Any) -> str:
    return "".join(f"{word} {i}" for word, i in zip((" at row", ", column"), index, strict=False))


def require(array: Any, holds: Any, name: str, rule: str) -> None:
    """Refuse concrete values for which `holds(values)` is false, and name the first."""
    values = concrete(array)
    if values is not None and not np.all(good := holds(values)):
        index = tuple(np.argwhere(~np.asarray(good))[0])
        raise ValueError(f"{name} has {values[index]}{_place(index)}, but must be {rule}.")


def unmasked(value: Any) -> Any:
    """The value with NaN for each masked entry, in lists too, whose masks NumPy would drop."""
    if isinstance(value, np.ma.MaskedArray):
        if not np.ma.is_masked(value):
            return value.data
        return np.ma.filled(value.astype(float if value.dtype.kind in "biuf" else object), np.nan)
    if isinstance(value, list | tuple):
        nested = (np.ma.MaskedArray, list, tuple)
        if any(issubclass(kind, nested) for kind in set(map(type, value))):
            return [unmasked(item) for item in value]
    return value


def as_array(value: Any, name: str) -> Any:
    """A NumPy or JAX array of anything."""
    if isinstance(value, eqx.Module):
        raise ValueError(f"{name} is {type(value).__name__}, but here it must be a plain array.")
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    value = plain_values(value) if is_frame(value) else unmasked(value)
    if not isinstance(value, jax.Array):
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} has rows of unequal length; pad or drop them.") from error
    return value


def as_numbers(value: Any, name: str, mend: str = "drop or fill NaN and infinite values") -> Any:
    """A NumPy or JAX array of finite real numbers, in the dtype that it came in."""
    value = as_array(value, name)
    if value.dtype == object:
        if (odd := first_odd(value.ravel().tolist())) is not None:
            index = np.unravel_index(odd, value.shape)
            raise ValueError(f"{name} has {value[index]!r}{_place(index)}, not a number. {_MEND}")
        value = value.astype(float)
    if value.dtype.kind in _KINDS and not jnp.issubdtype(value.dtype, jnp.floating):
        raise ValueError(f"{name} holds {_KINDS[value.dtype.kind]}, from row 0 on. {_MEND}")
    require(value, np.isfinite, name, f"finite: {mend}")
    return value


def _swamps_the_spread(column: np.ndarray, rounded: np.ndarray) -> bool:
    error, spread = np.max(np.abs(column - rounded)), np.ptp(column)
    # A column that is constant to float64's own rounding has nothing to lose.
    return not np.isfinite(error) or spread > 1e-14 * abs(column[0]) and error > 1e-3 * spread


def _merges_rows(column: np.ndarray) -> Any:
    """Whether float32 merges a tenth of the different values, or many of them into one.

    Among millions of values, some meet by chance, and that does no harm.
    """
    values = np.sort(column)
    values = values[np.append(True, np.diff(values) > 1e-14 * np.abs(values[1:]))]
    counts = np.unique_counts(values.astype(np.float32)).counts
    typical = len(values) / len(counts)
    return counts.max() >= 16 * typical or typical > 1 / 0.9 and len(counts) < 1e6


def _check_resolution(values: np.ndarray, name: str, *, are_points: bool) -> None:
    """Refuse a cast to float32 that rounds away the differences between rows."""
    for column in values.reshape(len(values), -1).T.astype(np.float64):
        with np.errstate(over="ignore"):
            rounded = column.astype(np.float32)
        if np.array_equal(column, rounded):
            continue
        if _swamps_the_spread(column, rounded) or are_points and _merges_rows(column):
            raise ValueError(
                f"{name} has values near {column[0]:.6g} that span {np.ptp(column):.3g}, and "
                f"float32 rounds them by up to {np.max(np.abs(column - rounded)):.3g}, which "
                f"merges rows. Centre {name} first (subtract its mean), or give all the inputs in "
                "float64."
            )


def on_device(array: Any, dtype: Any) -> Array:
    """A JAX array that shares no memory with the caller's. `jnp.asarray` might, and compiles."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(array, jax.Array):
        return array.astype(dtype)
    return jax.device_put(np.array(array, dtype))


def as_floats(
    value: Any, name: str, dtype: Any = None, *, are_points: bool = False
) -> Float[Array, "..."]:
    """A finite floating array of any shape. Traced infinities become NaN."""
    array = as_numbers(value, name)
    dtype = float_dtype(array) if dtype is None else dtype
    if is_traced(array):
        array = array.astype(dtype)
        return jnp.where(jnp.isinf(array), jnp.nan, array)
    if dtype == np.float32 and array.dtype != dtype and array.ndim > 0 and array.size > 0:
        _check_resolution(np.asarray(concrete(array)), name, are_points=are_points)
    return on_device(array, dtype)


def as_rows(X: Any, name: str = "X") -> Any:
    """A finite `(n, d)` NumPy or JAX array with at least one row, in the dtype that it came in."""
    X = as_numbers(without_labels(X, name), name)
    if X.ndim not in (1, 2) or X.size == 0:
        raise ValueError(
            f"{name} has shape {X.shape}, but must have shape (n, d), or (n,) for one column, "
            "with at least one row and one column. One point x is [x]."
        )
    return X[:, None] if X.ndim == 1 else X


def as_inputs(X: Any, name: str = "X", dtype: Any = None) -> Float[Array, "n d"]:
    """Numeric inputs as a floating `(n, d)` array."""
    return as_floats(as_rows(X, name), name, dtype, are_points=True)


def as_point(x: Any, name: str = "x") -> Any:
    """One point as a `(d,)` array, in the dtype that it came in."""
    x = as_numbers(x, name)
    if x.ndim > 1:
        raise ValueError(
            f"{name} has shape {x.shape}, but must be one point, of shape (d,). For many points "
            "use gram(kernel, X, Z), evaluate(f, X) or jax.vmap."
        )
    return x.reshape(-1)


def as_targets(y: Any, X: Shaped[Array, "n d"], name: str = "y") -> Float[Array, "n *p"]:
    """Targets of shape `(n,)` or `(n, p)`, one row for each of `X` and in its precision."""
    y = as_numbers(y, name)
    if y.ndim not in (1, 2) or y.shape[0] != X.shape[0] or y.size == 0:
        n = X.shape[0]
        raise ValueError(
            f"{name} has shape {y.shape} and X has shape {X.shape}, but {name} needs a row for "
            f"each row of X: shape ({n},), or ({n}, p) for p outputs."
        )
    return as_floats(y, name, float_dtype(X))


def as_mask(where: Any, shape: tuple[int, ...]) -> Any:
    """Booleans that say which entries of y count."""
    where = as_array(where, "where")
    if where.dtype == object:  # nullable booleans, of which some may be missing
        require(where, np.vectorize(lambda v: isinstance(v, bool)), "where", "True or False")
        where = where.astype(bool)
    if where.dtype != bool or where.shape != shape:
        raise ValueError(
            f"where has shape {where.shape} and dtype {where.dtype}, but must be booleans of shape "
            f"{shape}: True where y counts."
        )
    if not is_traced(where) and not np.any(concrete(where)):
        raise ValueError("where is False everywhere, but must keep at least one row.")
    return on_device(where, bool)


def without_gaps(y: Any, where: Any, name: str = "y") -> Any:
    """The targets as numbers. An entry that `where` leaves out becomes one that it keeps."""
    y = as_array(y, name)
    if where is not None and y.ndim in (1, 2) and y.shape[: where.ndim] == where.shape:
        xp = jnp if is_traced(y, where) else np
        y, kept = xp.asarray(y.astype(float) if y.dtype == object and xp is jnp else y), where
        kept = xp.broadcast_to(xp.asarray(kept).T, y.T.shape).T
        first = xp.take_along_axis(y, xp.argmax(kept, axis=0, keepdims=True), axis=0)
        y = xp.where(kept, y, xp.where(kept.any(axis=0), first, 0))
    return as_numbers(y, name, "leave out rows with NaN by where=, or drop or fill them")


def as_nonnegative(value: Any, name: str, dtype: Any) -> Float[Array, "..."]:
    """Variances, ridges and penalties. Traced negative values become NaN."""
    array = as_numbers(value, name)
    require(array, lambda values: values >= 0, name, "zero or positive")
    if is_traced(array):
        return array.astype(dtype) * jnp.where(array >= 0, 1, jnp.nan).astype(dtype)
    return on_device(array, dtype)


def as_count(value: Any, name: str, minimum: int = 1, maximum: int | None = None) -> int:
    """A Python integer that fixes a shape or a number of steps."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}, but must be a static integer, {minimum} or more.")
    if maximum is not None and int(value) > maximum:
        raise ValueError(
            f"{name} is {int(value):,}, but must be at most {maximum:,}, as memory grows with it."
        )
    return int(value)


def require_key(key: Any) -> None:
    """Refuse anything but a JAX random key."""
    dtype = getattr(key, "dtype", np.dtype(object))
    if not (jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32):
        raise ValueError(f"key is {key!r}, but must be a random key, such as jax.random.key(0).")

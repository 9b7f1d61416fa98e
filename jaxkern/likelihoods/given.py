"""`given=`: the data that come with each row, such as its trials, its offset or its weight."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Array

from jaxkern.core.arrays import is_traced, namespace, to_host
from jaxkern.core.columns import is_missing
from jaxkern.core.inputs import as_array, as_numbers, concrete, on_device, require, without_gaps

Given: TypeAlias = Mapping[str, Any]


class Key(NamedTuple):
    """What one key of `given=` may hold.

    Attributes:
        holds: Whether each value is allowed, in NumPy or JAX.
        rule: The same, as the end of a sentence.
        shape: That of one row.
        to_train: Whether data must come with it.
        to_predict: Whether new rows must.
    """

    holds: Callable[[Any], Any] = lambda values: values == values
    rule: str = "a finite number"
    shape: tuple[int, ...] = ()
    to_train: bool = False
    to_predict: bool = False


NOT_NEGATIVE = Key(lambda values: values >= 0, "a number, zero or positive")


def named_by(method: Callable[..., Any], after: int) -> dict[str, Key]:
    """The keywords that a method names after so many arguments. One with no default is needed."""
    named = list(inspect.signature(method).parameters.values())[after:]
    return {
        p.name: Key(to_train=p.default is p.empty, to_predict=p.default is p.empty)
        for p in named
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    }


def taking_any_keys(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that is spared the keys which it does not name."""
    named = inspect.signature(hook, follow_wrapped=False).parameters
    if any(p.kind is p.VAR_KEYWORD for p in named.values()):
        return hook

    @functools.wraps(hook)
    def call(*args: Any, **given: Any) -> Any:
        return hook(*args, **{key: value for key, value in given.items() if key in named})

    return call


def as_dict(given: Any) -> dict[str, Any]:
    """A user's `given=`, with its values unchecked. A frame gives each of its columns."""
    if nw.dependencies.is_into_dataframe(given):
        return {
            s.name: s.to_native() for s in nw.from_native(given, eager_only=True).iter_columns()
        }
    if not (given is None or isinstance(given, Mapping)):
        raise ValueError(
            f"given is a {type(given).__name__}, but must be a dict of arrays with a row each, "
            'such as given={"offset": values}.'
        )
    return dict(given or {})


def as_given(
    given: Any, keys: Mapping[str, Key], reader: str, n: int, dtype: Any, where: Any, is_new: bool
) -> dict[str, Array]:
    """A user's `given=` as checked arrays with n rows.

    What a key rules out is refused; but it becomes NaN if it is traced, or in a row that `where`
    leaves out.
    """
    given = as_dict(given)
    if unread := [name for name in given if name not in keys]:
        raise ValueError(
            f"given has the key {unread[0]!r}, but {reader} reads only {sorted(keys)}. Leave it "
            "out, or use a LatentGP whose likelihood's log_density names it."
        )
    for name, key in keys.items():
        if name not in given and (key.to_predict if is_new else key.to_train):
            raise ValueError(
                f"given lacks the key {name!r}, which {reader} needs for each "
                f"{'new ' * is_new}row. Pass given={{{name!r}: values}}."
            )
    return {
        name: _checked(value, f"given[{name!r}]", keys[name], n, dtype, where)
        for name, value in given.items()
    }


def _checked(value: Any, name: str, key: Key, n: int, dtype: Any, where: Any) -> Array:
    value, shape = as_array(value, name), (n, *key.shape)
    if value.shape not in ((), shape, (*shape, 1)):
        raise ValueError(
            f"{name} has shape {value.shape}, but must be one number or have shape {shape}, with a "
            "row for each row of X."
        )
    if value.dtype == object:  # text is refused here, and missing values below
        missing = np.vectorize(is_missing)(value)
        value = np.where(missing, np.nan, as_numbers(np.where(missing, 0, value), name))
    elif not jnp.issubdtype(value.dtype, jnp.floating):
        value = as_numbers(value, name)
    xp = namespace(value := to_host(value))
    value = xp.asarray(value, dtype if xp is jnp else float)
    value = xp.broadcast_to(value.reshape(shape if value.ndim else ()), shape)

    @np.errstate(invalid="ignore")
    def allows(values: Any) -> Any:
        return namespace(values).isfinite(values) & key.holds(values)

    if (kept := True if where is None else concrete(_by_row(where, value))) is not None:
        require(value, lambda values: (allows(values).T | ~np.transpose(kept)).T, name, key.rule)
    return on_device(xp.where(allows(value), value, np.nan), dtype)


def _by_row(where: Any, value: Any) -> Any:
    return where if where.ndim <= value.ndim else where.any(axis=1)


def filled(rows: Any, where: Any) -> Any:
    """Arrays with a row each, in which a row that `where` leaves out repeats one that it keeps."""
    if where is None:
        return rows
    return jax.tree.map(lambda value: without_gaps(value, _by_row(where, value)), rows)


def counted(where: Any, weight: Any, shape: tuple[int, ...]) -> Any:
    """`where`, of this shape, less the rows that have no weight."""
    if weight is None or not is_traced(weight) and np.all(concrete(weight) != 0):
        return where
    kept = namespace(weight).broadcast_to(weight != 0, shape[::-1]).T
    kept = kept if where is None else kept & to_host(where)
    if not is_traced(kept) and not kept.any():
        raise ValueError("given leaves every row without weight, but at least one must count.")
    return kept


class Parts(NamedTuple):
    """What is given, as inference takes it.

    Attributes:
        offset: What is added to f, or None.
        weight: How many times each row counts, or None.
        read: The keys that the likelihood's hooks get.
    """

    offset: Any
    weight: Any
    read: dict[str, Array]

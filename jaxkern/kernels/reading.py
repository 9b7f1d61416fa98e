"""Which columns of a table each part of a model reads, and names turned into positions.

A part reads all the columns that it is given, as numbers, unless it says otherwise:

- `_readers` names its fields that get the same rows. It reads nothing itself.
- `_keys` gives the names or numbers that it selects, and `_selected(columns)` those columns.
- `_bound(columns)` refuses columns that it cannot take, and returns it ready for them.
- `_place(d)` says which of d columns holds the labels of its groups.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import numpy as np

from jaxkern.core.columns import Column, position
from jaxkern.core.frames import Keys, Schema, read
from jaxkern.core.labels import listed
from jaxkern.core.parameters import modules_in, replace
from jaxkern.core.paths import PER_COLUMN, Labelled
from jaxkern.runtime.pinning import Replay, is_users

T = TypeVar("T")


def as_keys(keys: Any, name: str = "indices") -> tuple[str | int, ...]:
    """A user's names or numbers of columns."""
    found: list[Any] = [keys] if isinstance(keys, str) or not np.iterable(keys) else list(keys)
    found = [key.item() if eqx.is_array(key) and key.ndim == 0 else key for key in found]
    if not found or not all(type(key) is int or isinstance(key, str) for key in found):
        raise ValueError(
            f"{name} is {keys!r}, but must be column numbers or names, such as [0, 2] or "
            "['lon', 'lat']."
        )
    return tuple(found)


def find(keys: tuple[str | int, ...], columns: Sequence[Column], owner: str) -> tuple[int, ...]:
    """The position of each key, or nothing if all are numbers."""
    found = tuple(position(key, [column.name for column in columns], owner) for key in keys)
    return found if any(isinstance(key, str) for key in keys) else ()


def positions(keys: tuple[Any, ...], found: tuple[int, ...], owner: str) -> tuple[int, ...]:
    """The positions of a part's keys, given what `find` has found."""
    if not found and any(isinstance(key, str) for key in keys):
        raise ValueError(
            f"{owner} reads the columns {list(keys)} by name, but these inputs have no names. Give "
            "a frame, or column numbers. Inside Warped or a kernel of your own, only numbers serve."
        )
    return found or keys


def _is_users(part: Any) -> bool:
    return isinstance(part, Replay) or is_users(part)


def keys_read(part: Any) -> Keys:
    """The columns that a part reads, or a tuple of parts."""
    if _is_users(part):
        return None
    if hasattr(part, "_readers"):
        part = tuple(getattr(part, field) for field in part._readers)
    if isinstance(part, tuple):
        each: list[Any] = list(map(keys_read, part))
        return None if None in each else [key for keys in each for key in keys]
    return getattr(part, "_keys", None) if callable(part) else ()


def map_readers(fn: Callable[[Any, Any], Any], part: T, columns: Sequence[Any]) -> T:
    """`fn(reader, its columns)` in the place of each part that reads columns, outermost first."""
    if isinstance(part, tuple):
        return tuple(map_readers(fn, each, columns) for each in part)  # type: ignore[return-value]
    if hasattr(part, "_readers"):
        inner = {field: map_readers(fn, getattr(part, field), columns) for field in part._readers}
        return replace(part, **inner)
    found: Any = fn(part, columns) if callable(part) else part
    if not hasattr(found, "_selected") or _is_users(found):
        return found
    return replace(found, kernel=map_readers(fn, found.kernel, found._selected(columns)))


def columns_read(part: Any, d: int) -> list[int]:
    """Which of d columns a part reads, once it is bound."""
    found = set[int]()

    def visit(reader: Any, places: Sequence[int]) -> Any:
        if _is_users(reader) or not hasattr(reader, "_selected"):
            found.update(places)
        elif hasattr(reader, "_place"):
            found.add(places[reader._place(len(places))])
        return reader

    map_readers(visit, part, range(d))
    return sorted(found)


def require_numbers(part: Any, columns: Sequence[Column]) -> None:
    """Refuse categories whose codes would give a part another result if they were renamed."""
    for column in columns:
        if column.categories and getattr(part, "_reads_tokens", False):
            raise ValueError("X holds text, but the kernel takes tokens. Use encode_strings.")
        if column.is_group and hasattr(part, "_block"):
            raise ValueError(
                f"The column {column.name!r} holds the labels of Grouped, but "
                f"{type(part).__name__} would read them as numbers. Name the columns that it "
                "reads, with Columns(kernel, names)."
            )
        # Two categories are one apart in either order.
        if len(column.categories) > 2 and not column.is_ordered:
            raise ValueError(
                f"The column {column.name!r} holds the categories {listed(column.categories)}, "
                f"which have no order, but {type(part).__name__} would read their codes as "
                "numbers. Use kernel_for(X), or give that column to Categorical through Columns, "
                "or to a Trend. If they are numbers or do have an order, give the numbers."
            )


def _bound(part: Any, columns: Sequence[Column]) -> Any:
    if _is_users(part):  # which may well read codes
        return part
    if hasattr(part, "_bound"):
        return part._bound(columns)
    require_numbers(part, columns)
    return part


def _with_groups(part: Any, columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """The columns, each of which says whether it holds labels that no other part picks."""
    labels, picked = set[int](), set[int]()

    def visit(reader: Any, places: Sequence[int]) -> Any:
        if _is_users(reader) or not hasattr(reader, "_keys"):
            return reader
        own = [columns[j] for j in places]
        reader = reader._bound(own)
        if hasattr(reader, "_place"):
            labels.add(places[reader._place(len(own))])
        elif not has_groups(reader):
            names = [column.name for column in own]
            picked.update(places[position(key, names, "A part")] for key in reader._keys)
        return reader

    if has_groups(part):
        map_readers(visit, part, range(len(columns)))
    return tuple(c._replace(is_group=j in labels - picked) for j, c in enumerate(columns))


def has_groups(part: Any) -> bool:
    """Whether it holds a `Grouped` kernel."""
    return any(hasattr(module, "_place") and not _is_users(module) for module in modules_in(part))


def read_for(part: T, X: Any, name: str = "X", known: Schema = Schema()) -> tuple[T, Any, Schema]:
    """The part, ready for the columns of training inputs; their numbers; and how they were read."""
    X, schema = read(X, name, keys_read(part), known, functools.partial(_with_groups, part))
    return map_readers(_bound, part, schema.columns) if schema.columns else part, X, schema


def labelled(part: T, names: Sequence[str | None]) -> T:
    """The part for printing, in which values for each column stand beside those columns' names."""

    def one(reader: Any, names: Sequence[Any]) -> Any:
        values: dict[str, Any] = {field: getattr(reader, field, None) for field in PER_COLUMN}
        found = {
            field: Labelled(value, tuple(names))
            for field, value in values.items()
            if eqx.is_array(value) and value.shape == (len(names),) and all(names)
        }
        return replace(reader, **found) if found and isinstance(reader, eqx.Module) else reader

    return map_readers(one, part, names)

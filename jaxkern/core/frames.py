"""The one reader of tables, and what a model or a result remembers of the one it learnt from."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self, TypeAlias

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxkern.core.arrays import is_traced, namespace, on_host
from jaxkern.core.columns import (
    CATEGORIES,
    NUMBERS,
    UNREADABLE,
    Cells,
    Column,
    position,
    require_alike,
    values_of,
)
from jaxkern.core.dates import kind_of
from jaxkern.core.labels import listed

Keys: TypeAlias = Collection[str | int] | None
"""The names and numbers of the columns that something reads. None is all of them."""

_has = nw.dependencies


def is_frame(X: Any) -> bool:
    """Whether it is a frame or a series that narwhals reads."""
    if isinstance(X, np.ndarray | jax.Array | list | float | int):
        return False
    return _has.is_into_dataframe(X) or _has.is_into_series(X)


def _named_columns(X: Any) -> list[tuple[Any, Any]]:
    if _has.is_pandas_index(X):
        X = X.to_series() if X.nlevels == 1 else X.to_frame()
    if _has.is_pandas_like_dataframe(X):  # whose names may repeat, which narwhals refuses
        return list(X.items())
    if is_frame(X):
        frame = nw.from_native(X, eager_only=True, allow_series=True)
        return [
            (s.name, s) for s in ([frame] if isinstance(frame, nw.Series) else frame.iter_columns())
        ]
    if isinstance(X, list | tuple):
        if not X or is_traced(X) or np.asarray(X[0]).dtype.kind not in "OUMm":
            return []
        X = np.array(X, None if kind_of(np.asarray(X[0])) else object)
    elif getattr(getattr(X, "dtype", None), "kind", "f") not in "OUMm":
        return []
    array = np.asarray(X)
    if array.ndim not in (1, 2) or array.size == 0 or np.ma.is_masked(X):
        return []
    return [(None, column) for column in array.reshape(len(array), -1).T]


def split(X: Any, name: str = "X") -> list[Cells]:
    """The columns of a table. An array of numbers, or what has no columns, gives none."""
    found = [(None if key in (None, "") else str(key), data) for key, data in _named_columns(X)]
    return [Cells(key, data, (name, key or j)) for j, (key, data) in enumerate(found)]


def plain_values(X: Any) -> np.ndarray:
    """A frame or a series as it stands, with NumPy's dtypes for nullable ones where they serve."""
    columns = [
        values_of(nw.from_native(data, series_only=True))[0] for _, data in _named_columns(X)
    ]
    if _has.is_into_series(X):
        return columns[0].astype(object) if columns[0].dtype.kind == "U" else columns[0]
    are_numbers = columns and all(column.dtype.kind in "biuf" for column in columns)
    return np.stack(columns, axis=1) if are_numbers else np.asarray(X)


def require_same_rows(**arguments: Any) -> None:
    """Refuse two of pandas' indexes that hold the same labels in another order."""
    indexes = [
        (name, value.index)
        for name, value in arguments.items()
        if _has.is_pandas_like_dataframe(value) or _has.is_pandas_like_series(value)
    ]
    for (first, a), (second, b) in itertools.combinations(indexes, 2):
        is_comparable = len(a) == len(b) and a.nlevels == b.nlevels
        if is_comparable and not a.equals(b) and a.isin(b).all() and b.isin(a).all():
            raise ValueError(
                f"{first} and {second} have the same labels in their indexes, but in another "
                f"order, and rows are matched by position. Give {second}.loc[{first}.index], or "
                f"{second}.to_numpy() if the rows do match."
            )


def _places(names: Sequence[Any], wanted: Sequence[Column], name: str) -> list[int | None]:
    """Where each wanted column is among these: by name if both have names, else by position."""
    needed = [column.name for column in wanted if column.is_read]
    if not all(names) or not all(column.name for column in wanted):
        _require_width(len(names), wanted, name)
        return list(range(len(names)))
    places = {key: j for j, key in enumerate(names)}
    if missing := [key for key in needed if key not in places]:
        raise ValueError(
            f"{name} lacks the column {', '.join(map(repr, missing[:12]))}: it has "
            f"{listed(names)}, and the training data had {listed(needed)}. Columns are read by "
            "name, so add or rename it; a plain array goes by position."
        )
    if len(places) < len(names) and (twice := [key for key in needed if names.count(key) > 1]):
        raise ValueError(f"{name} has several columns named {twice[0]!r}. Drop or rename one.")
    return [places.get(column.name) for column in wanted]


def _require_width(width: int, wanted: Sequence[Column], name: str) -> None:
    if width != len(wanted):
        names = [column.name for column in wanted]
        raise ValueError(
            f"{name} has {width} column(s) and the training inputs had {len(names)}"
            f"{f' that are read, {listed(names)}' if all(names) else ''}, but their columns must "
            f"agree. One point is a row of shape (1, {len(names)})."
        )


def _one_row(x: Any, name: str) -> list[Cells]:
    """A point that has names: a dict, or a row of a pandas frame."""
    return [
        Cells(str(key), np.array([value], object), (name, str(key))) for key, value in x.items()
    ]


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """What is remembered of training data: a pytree with no leaves, and so part of a structure.

    Attributes:
        columns: One for each column of the array that the parts see. Empty for an array of
            numbers, and None if they are not known.
        rows: How many rows counted. It makes no two structures differ, so a compiled function
            would hand one result's count to the next. It is forgotten on entering one.
        outputs: The names of y's columns, if there are several.
        groups: What each group of a stack observes.
    """

    columns: tuple[Column, ...] | None = None
    rows: int | None = None
    outputs: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()

    def __eq__(self, other: Any) -> bool:
        return type(other) is Schema and self._structure == other._structure

    def __hash__(self) -> int:
        return hash((self.names, self.outputs))

    @property
    def _structure(self) -> tuple:
        return self.columns or (), self.outputs, self.groups

    def tree_flatten(self) -> tuple[tuple, Self]:
        return (), self

    @classmethod
    def tree_unflatten(cls, schema: Self, _: Any) -> Self:
        return schema if schema.rows is None or on_host() else schema.having(rows=None)

    def having(self, **fields: Any) -> Self:
        """A copy with these fields."""
        return dataclasses.replace(self, **fields)

    @classmethod
    def from_json(cls, columns: Any, rows: Any, outputs: Any = (), groups: Any = ()) -> Self:
        """The inverse of `vars`, after JSON has made lists of the tuples."""
        found = (
            Column(name, kind, tuple(labels), *rest) for name, kind, labels, *rest in columns or ()
        )
        return cls(None if columns is None else tuple(found), rows, tuple(outputs), tuple(groups))

    @property
    def names(self) -> tuple[str | None, ...]:
        """Those of the columns."""
        return tuple(column.name for column in self.columns or ())

    def _split(self, X: Any, name: str) -> list[Cells]:
        """`split`, in which a series that is indexed by the columns' names is one row."""
        names = set(self.names) - {None}
        if names and _has.is_pandas_like_series(X) and str(X.name) not in names:
            is_text = X.index.dtype.kind == "O" and len(names) > 1
            if is_text or X.index.dtype.kind == "O" and names <= set(X.index):
                return _one_row(X, name)
        return split(X, name)

    def numbers(self, X: Any, name: str = "X") -> Any:
        """New rows in the remembered columns, with days for times and codes for labels."""
        if hasattr(X, "_read_as"):  # observations
            return X._read_as(self, name)
        return self._numbers(X, self._split(X, name), name)

    def _numbers(self, X: Any, table: list[Cells], name: str) -> Any:
        if not table:
            if self.columns and len(shape := _shape_of(X)) in (1, 2):
                _require_width((*shape, 1)[1], self.columns, name)
            return X
        wanted = self.columns or (Column(None),) * len(table)
        size, found = len(table[0].data), []
        for j, column in zip(_places([c.name for c in table], wanted, name), wanted, strict=True):
            values = np.zeros(size, bool)
            with contextlib.suppress(*(() if column.is_read else (ValueError,))):
                values = values if j is None else table[j].numbers(column, self.columns is not None)
            found.append(values)
        return np.stack(found, axis=1)

    def with_groups_of(self, X: Any, name: str) -> Self:
        """The schema that also knows the new groups in some further training rows."""
        columns = list(self.columns or ())
        if not any(column.is_group for column in columns):
            return self
        own: Any = X._schema.columns if hasattr(X, "_read_as") else None
        if not (table := own or self._split(X, name)):
            return self
        for i, j in enumerate(_places([cells.name for cells in table], columns, name)):
            if j is None or not (known := columns[i]).is_group:
                continue
            if known.categories:
                columns[i] = _learnt(own[j], known) if own else table[j].learnt(known, True)
            elif not own:  # text among numbers could not be remembered
                table[j].numbers(known._replace(is_group=False))
        return self.having(columns=tuple(columns))

    def point(self, x: Any) -> Any:
        """`numbers` for one point: a date, a list, a dict, or a row of a frame."""
        if isinstance(x, jax.Array) or is_traced(x):
            return x
        is_row = _has.is_pandas_like_series(x) and (
            x.index.dtype.kind == "O" or set(map(str, x.index)) == set(self.names)
        )
        if is_row or isinstance(x, Mapping):
            return self._numbers(x, _one_row(x, "x"), "x")[0]
        if _has.is_into_dataframe(x):
            return self.numbers(x, "x")[0] if len(x) == 1 else x
        table = split([list(x) if np.iterable(x) and not isinstance(x, str) else [x]], "x")
        return self._numbers(x, table, "x")[0] if table else x

    def recoded(self, rows: Any, source: "Schema", name: str, *, are_points: bool = True) -> Any:
        """Numbers that were read as `source`, as this schema would have read them.

        The columns are along the last axis. Directions, unlike points, hold no codes.
        """
        if not self.columns or not source.columns or source.columns == self.columns:
            return rows
        xp, found = namespace(rows), []
        for j, known in zip(_places(source.names, self.columns, name), self.columns, strict=True):
            values = xp.zeros_like(rows[..., 0])
            with contextlib.suppress(*(() if known.is_read else (ValueError,))):
                if j is not None:
                    values = _recoded(rows[..., j], source.columns[j], known, name, are_points)
            found.append(values)
        return xp.stack(found, axis=-1)

    def targets(self, y: Any, name: str) -> Any:
        """A frame with a column for each output, as an array in their remembered order."""
        if not self.outputs or not _has.is_into_dataframe(y):
            return y
        table = split(y, name)
        places: Any = _places([c.name for c in table], list(map(Column, self.outputs)), name)
        return np.stack([plain_values(table[j].data) for j in places], axis=1)


def _shape_of(X: Any) -> tuple[int, ...]:
    if isinstance(X, list | tuple) and X:
        return len(X), *_shape_of(X[0])
    return getattr(X, "shape", ())


def _recoded(values: Any, column: Column, known: Column, name: str, are_points: bool) -> Any:
    if column.kind == NUMBERS and (known.kind != CATEGORIES or column.name is None):
        return values
    require_alike(column, known, name, column.name)
    if not are_points or known.categories[: len(column.categories)] == column.categories:
        return values
    xp, codes = namespace(values), known.codes(column.categories)
    if not is_traced(values):
        for code in np.unique(np.asarray(values)).astype(int):
            if codes[code] < 0:
                raise ValueError(
                    f"{name} has {column.categories[code]!r} in column {column.name!r}, which is "
                    f"not among the training inputs' categories, {listed(known.categories)}."
                )
    return xp.asarray(codes, values.dtype)[values.astype(int)]


def marked(columns: Sequence[Column], keys: Keys) -> tuple[Column, ...]:
    """The columns, each of which says whether it is among those with these keys."""
    names = [column.name for column in columns]
    read = range(len(names)) if keys is None else {position(key, names, "A part") for key in keys}
    return tuple(column._replace(is_read=j in read) for j, column in enumerate(columns))


def _layout(names: Sequence[str | None], keys: Keys, known: Schema) -> tuple[Column, ...]:
    """The columns that the parts will see. Those that are new have only their names so far."""
    if known.columns:
        new = (key for key in names if key in (keys or ()) and key not in known.names)
        return marked([*known.columns, *map(Column, new)], keys)
    # Numbers count all of a table's columns, so only names let the others go.
    is_named = bool(keys) and all(isinstance(key, str) for key in keys or ())
    if not is_named and len(set(names)) < len(names):
        names = [None] * len(names)
    return tuple(c for c in marked(list(map(Column, names)), keys) if c.is_read or not is_named)


def _learnt(column: Column, known: Column | None) -> Column:
    return column if known is None else known.extended(column.categories)


def read(
    X: Any,
    name: str = "X",
    keys: Keys = None,
    known: Schema = Schema(),
    with_groups: Callable[[tuple[Column, ...]], tuple[Column, ...]] = tuple,
) -> tuple[Any, Schema]:
    """Training inputs as numbers, and how they were read.

    Args:
        X: A table, an array, or observations.
        name: The argument's, for messages.
        keys: The columns that are read.
        known: What earlier training has fixed.
        with_groups: Says of each column whether it `is_group`.
    """
    own: Any = X._schema if hasattr(X, "_read_as") else None
    table = [] if own else known._split(X, name)
    names = own.names if own else [cells.name for cells in table]
    if not names:
        columns = with_groups(marked(known.columns, keys)) if known.columns else None if own else ()
        return known.numbers(X, name), known.having(columns=columns)
    layout, columns = with_groups(_layout(names, keys, known)), ()
    for i, (j, column) in enumerate(zip(_places(names, layout, name), layout, strict=True)):
        old, is_group = column if i < len(known.columns or ()) else None, column.is_group
        with contextlib.suppress(*(() if column.is_read else (ValueError,))):
            if j is not None:
                found = _learnt(own.columns[j], old) if own else table[j].learnt(old, is_group)
                column = found._replace(name=column.name, is_read=column.is_read, is_group=is_group)
        columns += (column,)
    has_text = any(column.categories and not column.is_group for column in columns)
    if has_text and not own and not known.columns and not is_frame(X):
        return X, Schema()  # in an array or a list, text is more likely a mistake
    schema = known.having(columns=columns)
    rows = X._read_as(schema, name) if own else schema._numbers(X, table, name)
    return rows, known.having(columns=()) if set(columns) == {Column(None)} else schema


def read_any(X: Any, name: str) -> tuple[Any, Schema]:
    """Rows that wait for `recoded`, when it is not yet known which of their columns are read."""
    if not is_frame(X) or not (table := split(X, name)):
        return X, Schema()
    columns, found = [], []
    for cells in table:
        try:
            column, values = cells.column, cells.numbers(cells.column)
        except ValueError:
            column, values = Column(cells.name, UNREADABLE), np.zeros(len(cells.data), bool)
            if len(table) == 1:
                raise
        columns.append(column)
        found.append(values)
    return np.stack(found, axis=1), Schema(tuple(columns))


def without_labels(X: Any, name: str) -> Any:
    """Rows by position, with days for their times, where nothing will remember categories."""
    rows, schema = read(X, name)
    if labelled := [column.name for column in schema.columns or () if column.categories]:
        raise ValueError(f"{name} holds text in column {labelled[0]!r}, but here must be numbers.")
    return rows

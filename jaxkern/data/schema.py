"""What a result remembers of its training inputs, so that new ones are read in the same way."""

import dataclasses
import warnings
from typing import Any, Self

import jax
import numpy as np

from jaxkern.data.columns import CATEGORIES, NUMBERS, Column, is_frame, is_missing, split, stacked
from jaxkern.data.dates import in_days
from jaxkern.errors import is_traced
from jaxkern.host import on_host


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """A pytree with no leaves. All schemas are equal, so that none makes two structures differ.

    A compiled function would then hand one result's schema to the next. So a schema that enters a
    compiled function is forgotten.

    Attributes:
        columns: Empty for an array of numbers, and None if they are not known.
        rows: How many rows were conditioned on, if that is known.
    """

    columns: tuple[Column, ...] | None = None
    rows: int | None = None

    def __eq__(self, other: Any) -> bool:
        return type(other) is Schema

    def __hash__(self) -> int:
        return hash(Schema)

    def tree_flatten(self) -> tuple[tuple, Self]:
        return (), self

    @classmethod
    def tree_unflatten(cls, schema: Self, _: Any) -> Self:
        return schema if (schema.columns, schema.rows) == (None, None) or on_host() else cls()

    def numbers(self, X: Any, name: str = "X") -> Any:
        """New rows, with days for their times and the remembered codes for their categories."""
        parts = split(X)
        known = self.columns or (Column(None),) * len(parts)
        if not parts or len(parts) != len(known):
            return X  # the check of shapes will speak
        given, names = ([c.name for c in each] for each in ((c for c, _ in parts), known))
        if given != names and set(given) == set(names):
            warnings.warn(
                f"{name} has the columns {given}, and the training inputs had {names}. Columns are "
                f"matched by position, so put them in that order: {name}[{names}].",
                stacklevel=4,
            )
        for j, ((column, _), old) in enumerate(zip(parts, known, strict=True)):
            self._require_alike(column, old, name, column.name or j, is_frame(X))
        if all(column.kind == NUMBERS for column, _ in parts):
            return X
        pairs = zip(parts, known, strict=True)
        return stacked([_as_numbers(*part, old, name) for part, old in pairs])

    def point(self, x: Any) -> Any:
        """`numbers` for one point, which may be a date, or a list that holds dates or text."""
        if isinstance(x, jax.Array) or is_traced(x):
            return x
        row = [list(x) if np.iterable(x) and not isinstance(x, str) else [x]]
        return x if (found := self.numbers(row, "x")) is row else found[0]

    def _require_alike(
        self, column: Column, old: Column, name: str, place: Any, in_frame: bool
    ) -> None:
        found = f"{name} holds {'text' if column.categories else column.kind} in column {place!r}"
        if column.kind == CATEGORIES and self.columns is None:
            raise ValueError(
                f"{found}, but no categories are remembered for it. Condition on a frame, outside "
                "jit, or give the codes."
            )
        # Days and codes may stand for what they mean, but a frame's own codes need not be ours.
        stands_in = column.kind == NUMBERS and not (in_frame and old.kind == CATEGORIES)
        if column.kind != old.kind and not stands_in and self.columns is not None:
            raise ValueError(
                f"{found}, where the training inputs held {old.kind}. Give the same kinds of "
                "column, in the same order."
            )


def _as_numbers(column: Column, values: np.ndarray, old: Column, name: str) -> np.ndarray:
    if column.kind != CATEGORIES:
        return values if column.kind == NUMBERS else in_days(values, name)
    codes = {category: code for code, category in enumerate(old.categories)}
    found = np.array([-1 if is_missing(v) else codes.get(str(v), -1) for v in values.tolist()])
    if found.size and found[row := found.argmin()] < 0:
        raise ValueError(
            f"{name} has {values.tolist()[row]!r} at row {row} of column {column.name!r}, which is "
            f"not among the training inputs' {len(codes)} categories, {list(codes)[:10]}. Drop "
            "that row, or declare the category in the column's dtype before conditioning."
        )
    return found


def read(X: Any, name: str = "X") -> tuple[Any, Schema]:
    """Training inputs with numbers for their times and a frame's text, and how that was done."""
    columns = tuple(column for column, _ in split(X))
    if not columns:
        return X, Schema(() if not dataclasses.is_dataclass(X) else None)
    if not is_frame(X) and any(column.kind == CATEGORIES for column in columns):
        return X, Schema()  # in an array or a list, text is more likely a mistake
    return Schema(columns).numbers(X, name), Schema(columns)

"""Users' columns on matplotlib's axes: their numbers, their names and their dates."""

from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import ConciseDateFormatter

from jaxkern.core.dates import DATES, as_dates
from jaxkern.core.frames import Column, is_missing, read, split
from jaxkern.core.inputs import as_array, as_count, as_numbers, as_rows


def new_unless(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


class Table(NamedTuple):
    """Rows as numbers, and what their columns are."""

    rows: np.ndarray
    columns: tuple[Column, ...]

    def along(self, j: int, values: Any = None) -> Any:
        """Column j, or other values in its units, as matplotlib takes them."""
        values = self.rows[:, j] if values is None else values
        return as_dates(values) if self.columns[j].kind == DATES else values

    def label(self, axis: Axis, j: int) -> None:
        """Name an axis on which column j has been drawn."""
        if (name := self.columns[j].name) is not None:
            axis.set_label_text(name, parse_math=False)
        if self.columns[j].kind == DATES:
            axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))


def table(source: Any, X: Any, name: str, count: int | None = None) -> Table:
    """A user's rows, read as the source's training inputs were if it remembers those."""
    schema = getattr(source, "_schema", None) or read(X, name)[1]
    rows = np.asarray(as_rows(schema.numbers(X, name), name))
    if count not in (None, rows.shape[1]):
        raise ValueError(
            f"{name} has shape {rows.shape}, but this picture needs {count} column(s). band and "
            "draws show one input and surface shows two, and each shows one output."
        )
    given, blank = [column for column, _ in split(X)], [Column(None)] * rows.shape[1]
    known: Any = schema.columns if len(schema.columns or ()) == len(blank) else given or blank
    columns = zip(known, given or blank, strict=True)
    return Table(rows, tuple(old._replace(name=old.name or new.name) for old, new in columns))


def one_output(values: Any, output: int | None, name: str) -> np.ndarray:
    """The values of the chosen output, or of the only one."""
    values = np.asarray(values)
    values = values.reshape(len(values), -1)
    if output is None and values.shape[1] > 1:
        raise ValueError(
            f"{name} has shape {values.shape}, but a picture shows one output. Choose it with "
            "output=."
        )
    if output is not None and as_count(output, "output", 0) >= values.shape[1]:
        raise ValueError(f"output is {output}, but there are {values.shape[1]}, counted from 0.")
    return values[:, output or 0]


def observations(
    source: Any, data: Any, count: int | None, output: int | None
) -> tuple[Table, Table]:
    """A pair `(X, y)` as two tables of the same rows, without those where y is missing."""
    X, y = table(source, data[0], "The data's X", count), as_array(data[1], "The data's y")
    if y.ndim not in (1, 2) or len(y) != len(X.rows):
        raise ValueError(
            f"The data's y has shape {y.shape} and X has shape {X.rows.shape}; rows must agree."
        )
    names = [column.name for column, _ in split(data[1])]
    output = None if y.size == len(y) else output
    y = one_output(y, output, "The data's y")
    kept = np.array([not is_missing(value) for value in y.tolist()])
    y = np.asarray(as_numbers(y if kept.all() else np.where(kept, y, 0), "The data's y"), float)
    column = Column(names[output or 0] if names else None)
    return X._replace(rows=X.rows[kept]), Table(y[kept, None], (column,))

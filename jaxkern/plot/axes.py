"""Users' columns on matplotlib's axes: their numbers, their names and their dates."""

import datetime
import zoneinfo
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from jaxkern.core.columns import Column, is_missing
from jaxkern.core.dates import DATES, as_dates
from jaxkern.core.frames import read, require_same_rows, split
from jaxkern.core.inputs import as_array, as_count, as_numbers, as_rows
from jaxkern.gp.model import Model
from jaxkern.gp.posterior import warn_of_prior
from jaxkern.gp.reading import read_inputs


def new_unless(ax: Axes | None) -> Axes:
    """The given axes, or those of a new figure."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _zone(name: str | None) -> datetime.tzinfo:
    """The zone in which to show dates. UTC stands in for one that has no place's name."""
    try:
        return zoneinfo.ZoneInfo(name) if name else datetime.UTC
    except (zoneinfo.ZoneInfoNotFoundError, ValueError):
        return datetime.UTC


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
            zone = _zone(self.columns[j].zone)
            axis.set_major_locator(AutoDateLocator(zone))
            axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator(), zone))


def knowing(source: Any, X: Any) -> Any:
    """The source, ready for the numbers of these rows. A model may not have met its columns yet."""
    return read_inputs(source, X)[0] if isinstance(source, Model) else source


def to_predict(source: Any, X: Any) -> Any:
    """`knowing`, with the warning that `predict` would give of the user's own object."""
    if (found := knowing(source, X)) is not source:
        warn_of_prior(source)
    return found


def table(source: Any, X: Any, name: str, count: int | None = None) -> Table:
    """A user's rows, read as the source's training inputs were if it remembers those."""
    schema: Any = getattr(source, "_schema", None)
    if schema is None or schema.columns is None:
        schema = read(X, name)[1]
    rows = np.asarray(as_rows(schema.numbers(X, name), name))
    if count not in (None, rows.shape[1]):
        raise ValueError(
            f"{name} has shape {rows.shape}, but this picture needs {count} column(s). band and "
            "draws show one input and surface shows two, and each shows one output."
        )
    blank, names = (Column(None),) * rows.shape[1], [cells.name for cells in split(X)]
    columns = schema.columns or blank
    if not any(schema.names) and len(names) == len(columns):
        columns = tuple(c._replace(name=name) for c, name in zip(columns, names, strict=True))
    return Table(rows, columns)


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
    require_same_rows(X=data[0], y=data[1])
    model, X = getattr(source, "model", source), table(source, data[0], "The data's X", count)
    y = as_array(
        model._as_numbers(data[1]) if isinstance(model, Model) else data[1], "The data's y"
    )
    if y.ndim not in (1, 2) or len(y) != len(X.rows):
        raise ValueError(
            f"The data's y has shape {y.shape} and X has shape {X.rows.shape}; rows must agree."
        )
    names: Any = [cells.name for cells in split(data[1])]
    if len(names) > 1 and (schema := getattr(source, "_schema", None)) and schema.outputs:
        y, names = as_array(schema.targets(data[1], "The data's y"), "y"), schema.outputs
    output = None if y.size == len(y) else output
    y = one_output(y, output, "The data's y")
    kept = np.array([not is_missing(value) for value in y.tolist()])
    y = np.asarray(as_numbers(y if kept.all() else np.where(kept, y, 0), "The data's y"), float)
    column = Column(names[output or 0] if names else None)
    return X._replace(rows=X.rows[kept]), Table(y[kept, None], (column,))

"""An independent copy of a kernel for each group of rows."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.core.arrays import namespace
from jaxkern.core.columns import Column, position
from jaxkern.core.frames import Keys
from jaxkern.core.inputs import as_rows, float_dtype, require
from jaxkern.core.parameters import replace
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.reading import as_keys, find, keys_read, positions
from jaxkern.kernels.spectra import Term
from jaxkern.kernels.wrappers import Mapped


def _as_key(by: Any) -> str | int:
    if len(keys := as_keys(by, "by")) != 1:
        raise ValueError(
            f"by is {by!r}, but must be the name or number of one column. For groups within "
            "groups, use Grouped(Grouped(kernel, inner), outer)."
        )
    return keys[0]


def _are_distinct(labels: Any, dtype: Any) -> Any:
    """Whether these whole numbers stay apart from their neighbours in this precision."""
    return abs(labels) < 2.0 ** (np.finfo(dtype).nmant + 1)


class Grouped(Mapped):
    """`kernel` within each group of rows, and zero between groups: a random effect.

    The groups are independent and share the hyperparameters. Labels are any text or integers, and
    one that training did not have is a new group, which keeps its prior. `Panel` solves a sum of
    such terms in time that is linear in the groups.

    Attributes:
        kernel: It sees the other columns, whose numbers then do not count the labels' column.
        by: The name or number of the column of labels.

    Example:
        ```python
        intercept = jk.Grouped(jk.Constant(), "subject")
        slope = jk.Grouped(jk.Columns(jk.Linear(), ["day"]), "subject")
        K = jk.gram(jk.Grouped(jk.RBF(), 1), [[0.5, 308], [0.7, 309], [0.9, 308]])
        ```
    """

    by: Any = eqx.field(static=True, converter=_as_key)
    # Where the name was found, when a table was last read.
    _found: tuple[int, ...] = eqx.field(static=True, default=(), init=False, repr=False)

    @property
    def _keys(self) -> Keys:
        keys, by = keys_read(self.kernel), self.by
        if keys is None or not all(isinstance(key, str) for key in keys):
            return None  # numbers count the columns that are left
        return (by, *keys)

    def _bound(self, columns: Sequence[Column]) -> Self:
        return replace(self, _found=find((self.by,), columns, "Grouped"))

    def _place(self, d: int) -> int:
        """That of the labels among d columns."""
        return position(positions((self.by,), self._found, "Grouped")[0], [None] * d, "Grouped")

    def _selected(self, columns: Sequence[Any]) -> list[Any]:
        """The entries for the other columns, or none if that of the labels is not there."""
        (place,) = self._found or (self.by,)
        if isinstance(place, str) or not -len(columns) <= place < len(columns):
            return []
        return [column for j, column in enumerate(columns) if j != place % len(columns)]

    def _grouped_by(self, columns: Sequence[Any]) -> list[Any]:
        inner = self.kernel._grouped_by(others) if (others := self._selected(columns)) else []
        return [columns[self._place(len(columns))], *inner]

    def _map(self, X: Array) -> Array:
        if others := [j for j in range(X.shape[1]) if j != self._place(X.shape[1])]:
            return X[:, np.array(others)]
        if keys_read(self.kernel) != []:
            raise ValueError(
                f"X has only the column of labels, which leaves none for {self.kernel._name}. Add "
                "its columns, or for a random intercept use Grouped(Constant(), by)."
            )
        return 0 * X

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """The inner kernel checks the other columns, and integers stay so if it keeps them."""
        dtype = float_dtype(X := as_rows(X, name))
        rule = f"a label that {dtype} tells from the next. Give such labels as text, in a frame"
        require(X[:, self._place(X.shape[1])], lambda v: _are_distinct(v, dtype), name, rule)
        return self._checked(X, name, f"{name} without its labels")

    def __call__(self, x: Array, z: Array) -> Array:
        return self._block(self._features(x[None]), self._features(z[None]))[0, 0]

    def _labels(self, X: Array) -> tuple[Array, Array]:
        """Each row's label, and a factor for it: 1, or NaN if the label is bad."""
        labels, dtype = X[:, self._place(X.shape[1])], float_dtype(X)
        return labels, jnp.where(_are_distinct(labels, dtype), 1, jnp.nan).astype(dtype)

    def _features(self, X: Array) -> Any:
        return *self._labels(X), super()._features(X)

    def _block(self, F: Any, G: Any) -> Array:
        (a, left, F), (b, right, G) = F, G
        return (a[:, None] == b) * left[:, None] * right * self.kernel._block(F, G)

    def _diagonal(self, F: Any) -> Array:
        return F[1] * self.kernel._diagonal(F[2])

    def _terms(self, X: Array) -> list[Term]:
        return Kernel._terms(self, X)

    @property
    def _smoothness(self) -> int:  # type: ignore[override]
        return 0

    def _smoothness_along(self, d: int) -> Array:
        inner = self.kernel._smoothness_along(max(1, d - 1))[: d - 1]
        return namespace(inner).insert(inner, self._place(d), 0)

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        place, others = self._place(len(names)), tuple(self._selected(names))
        inner = self.kernel._coordinates(self._map(X), others) if others else {}
        return {names[place]: X[:, place]} | inner

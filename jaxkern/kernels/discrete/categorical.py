"""A kernel on unordered categories."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.inputs import as_count, as_rows
from jaxkern.kernels.base import Kernel, per_column
from jaxkern.kernels.discrete.codes import MAX_CODES, as_codes, read_codes
from jaxkern.parameters import Parameter, Role, declare, scalar


def _as_counts(value: Any) -> Any:
    counts = tuple(as_count(n, "n_categories") for n in np.atleast_1d(value).tolist())
    if not counts or max(counts) > MAX_CODES:
        raise ValueError(f"n_categories is {value!r}, but must be counts up to {MAX_CODES:,}.")
    return counts if np.ndim(value) else counts[0]


class Categorical(Kernel):
    """variance · exp(−Σⱼ [xⱼ ≠ zⱼ] / lengthscaleⱼ), on columns of codes 0, 1, …, n_categories − 1.

    Two different categories have correlation exp(−1/lengthscale), so `fit` learns how much they
    share. The order of the codes means nothing. They may be whole floats, so one array can hold
    them beside numeric columns.

    Attributes:
        n_categories: How many categories there are: a number, or one for each column.
        lengthscale: A scalar, or one value for each column. It has no units.
        variance: k(x, x).

    Example:
        ```python
        k = jk.Columns(jk.RBF(), [0]) * jk.Columns(jk.Categorical(3), [1])
        K = jk.gram(k, [[0.5, 0], [0.7, 2], [0.9, 0]])
        ```
    """

    n_categories: Any = eqx.field(static=True, converter=_as_counts)
    lengthscale: Parameter = declare(Role(positive=True, max_ndim=1), default=1.0)
    variance: Parameter = scalar(units="y2")

    _smoothness: ClassVar[int] = 0

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """Rows of codes, with a column for each categorical variable."""
        X, counts = as_rows(X, name), np.asarray(self.n_categories)
        if counts.shape not in ((), X.shape[1:]):
            raise ValueError(
                f"{name} has shape {X.shape}, but n_categories is {self.n_categories}. Give one "
                "count for each column, and select the columns with Columns(kernel, indices)."
            )
        rule = f"a category's code: a whole number from 0 to {(counts - 1).tolist()}"
        return as_codes(X, name, rule, counts)

    def __call__(self, x: Array, z: Array) -> Array:
        return self._block(self._features(x[None]), self._features(z[None]))[0, 0]

    def _features(self, X: Array) -> Any:
        return read_codes(X, self.variance.dtype, self.n_categories)

    def _block(self, F: Any, G: Any) -> Array:
        (X, left), (Z, right) = F, G
        rates = 1 / per_column(self.lengthscale, X.shape[1], "lengthscale")
        distance = sum((X[:, j, None] != Z[:, j]) * rates[j] for j in range(X.shape[1]))
        return self.variance * jnp.exp(-distance) * left[:, None] * right

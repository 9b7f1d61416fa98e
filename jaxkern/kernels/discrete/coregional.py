"""A learnt covariance matrix between outputs."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.host import namespace
from jaxkern.inputs import as_count, as_numbers, as_rows
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.discrete.codes import as_codes, read_codes
from jaxkern.numerics.linalg.cholesky import add_diagonal
from jaxkern.numerics.precision import matmul
from jaxkern.parameters import Parameter, Role, Scales, declare, replace


class Coregional(Kernel):
    """B[i, j] on one column of codes 0, 1, …, n_outputs − 1, where B = WWᵀ + diag(κ).

    B is held as its diagonal and its `loadings`, W/√κ, which have no units. So outputs may be in
    any units, and the correlation of two is lᵢ·lⱼ / √((1 + ‖lᵢ‖²)(1 + ‖lⱼ‖²)).

    Attributes:
        n_outputs: How many outputs there are.
        rank: The number of columns of W.
        variance: The diagonal of B: a scalar is given to each output.
        loadings: Of shape `(n_outputs, rank)`. By default they are fixed ones of full rank.

    Example:
        ```python
        k = jk.Columns(jk.RBF(), [0]) * jk.Columns(jk.Coregional(2), [1])
        K = jk.gram(k, [[0.5, 0], [0.7, 1], [0.9, 0]])
        ```
    """

    n_outputs: int = eqx.field(static=True)
    rank: int = eqx.field(static=True)
    variance: Parameter = declare(Role(positive=True, max_ndim=1))
    loadings: Parameter = declare(Role())

    _smoothness: ClassVar[int] = 0

    def __init__(self, n_outputs: int, rank: int = 1, *, variance: Any = 1.0, loadings: Any = None):
        p, r = self.n_outputs, self.rank = as_count(n_outputs, "n_outputs"), as_count(rank, "rank")
        if r > p:
            raise ValueError(f"rank is {r}, but must be at most n_outputs, {p}.")
        self.variance = for_each_output(variance, p, "variance")
        self.loadings = as_numbers(_generic(p, r) if loadings is None else loadings, "loadings")
        if self.loadings.shape != (p, r):
            raise ValueError(f"loadings has shape {self.loadings.shape}, but must have {(p, r)}.")

    @property
    def covariance(self) -> Float[Array, "p p"]:
        """B."""
        shape = add_diagonal(matmul(self.loadings, self.loadings.T), 1)
        scale = jnp.sqrt(self.variance / jnp.diagonal(shape))
        return scale[:, None] * shape * scale

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """One column of codes."""
        if (X := as_rows(X, name)).shape[1] != 1:
            raise ValueError(
                f"{name} has shape {X.shape}, but Coregional takes one column of codes. Select it "
                "with Columns(kernel, indices)."
            )
        rule = f"an output's code: a whole number from 0 to {self.n_outputs - 1}"
        return as_codes(X, name, rule, self.n_outputs)

    def __call__(self, x: Array, z: Array) -> Array:
        return self._block(self._features(x[None]), self._features(z[None]))[0, 0]

    def _features(self, X: Array) -> Any:
        return read_codes(X, self.variance.dtype, self.n_outputs)

    def _block(self, F: Any, G: Any) -> Array:
        (i, left), (j, right) = F, G
        return self.covariance[i[:, 0]][:, j[:, 0]] * left[:, None] * right

    def _start(self, scales: Scales) -> Self:
        xp, y = namespace(scales.X, scales.y), scales.y
        belongs = (np.arange(self.n_outputs) == scales.X).astype(y.dtype)
        squares = ((y - y.mean(axis=0)) ** 2).mean(axis=1)
        value = scales.variance * (squares @ belongs) / (belongs.sum(axis=0) * squares.mean())
        return replace(self, variance=xp.where(value > 0, value, self.variance))

    def _like(self, residuals: Float[Array, "n p"], variance: Float[Array, " p"]) -> Self:
        """A start with these variances, and with the main correlations of these columns."""
        xp, lengths = namespace(residuals, variance), (residuals**2).sum(axis=0) ** 0.5
        unit = residuals / xp.where(lengths > 0, lengths, 1)
        values, vectors = (part[..., -self.rank :] for part in xp.linalg.eigh(unit.T @ unit))
        loadings = vectors * xp.sqrt(xp.maximum(values, 0.1))
        return replace(
            self,
            variance=xp.where(variance > 0, variance, self.variance).astype(self.variance.dtype),
            loadings=loadings.astype(self.loadings.dtype),
        )


def _generic(p: int, rank: int) -> np.ndarray:
    """Cosines with unequal rows: equal ones would get equal gradients, and never change sign."""
    place = (np.arange(p)[:, None] + 0.5) / p
    return np.cos(np.pi * place * np.arange(rank)) * (1 - place / 2) / (1 + np.arange(rank))


def for_each_output(value: Any, p: int, name: str) -> Any:
    """A scalar or p numbers, as p numbers."""
    value = as_numbers(value, name)
    if value.shape not in ((), (p,)):
        raise ValueError(
            f"{name} has shape {value.shape}, but must be a scalar or have one value for each "
            f"output: shape ({p},)."
        )
    return namespace(value).broadcast_to(value, (p,))

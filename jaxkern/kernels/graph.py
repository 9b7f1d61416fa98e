"""Kernels on the nodes of a graph, as functions of its Laplacian."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float

from jaxkern.core.arrays import is_traced, namespace
from jaxkern.core.inputs import as_numbers, as_rows, require
from jaxkern.core.parameters import Parameter, Scales, fixed, replace, scalar
from jaxkern.core.precision import matmul
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.categorical import as_codes, read_codes
from jaxkern.runtime.memory import require_memory


def _as_adjacency(adjacency: Any) -> np.ndarray:
    if is_traced(adjacency):
        raise ValueError(
            "adjacency is traced, but must be concrete: it is decomposed once, when the kernel is "
            "made. Make the kernel outside jit, and pass that in."
        )
    sparse = scipy.sparse.issparse(adjacency)
    A = adjacency if sparse else as_numbers(adjacency, "adjacency")
    if A.ndim != 2 or A.shape[0] != A.shape[1] or A.shape[0] == 0:
        raise ValueError(
            f"adjacency has shape {A.shape}, but must be square, with a row for each node. For a "
            "networkx graph, use networkx.to_numpy_array(graph)."
        )
    N = A.shape[0]
    require_memory(6 * 8 * N**2, (N, N), "Use a smaller or a coarser graph.")
    A = np.asarray(as_numbers(A.toarray(), "adjacency") if sparse else A, np.float64)
    require(A, lambda A: A >= 0, "adjacency", "zero or positive")
    rule = "symmetric: for a directed graph, use A + A.T"
    require(A, lambda A: np.isclose(A, A.T, rtol=1e-6, atol=0), "adjacency", rule)
    return (A + A.T) / 2


def _laplacian_spectrum(A: np.ndarray, normalized: bool) -> tuple[np.ndarray, np.ndarray]:
    degrees = A.sum(axis=1)
    L = np.diag(degrees) - A
    if normalized:
        root = np.sqrt(np.where(degrees > 0, degrees, 1))
        L = L / root[:, None] / root
    values, vectors = np.linalg.eigh(L)
    # Each connected part has an eigenvalue of exactly zero.
    return np.where(values > len(A) * np.finfo(float).eps * values[-1], values, 0), vectors


class _OnGraph(Kernel):
    """U diag(Φ(λ)) Uᵀ for the Laplacian U diag(λ) Uᵀ, scaled to a mean diagonal of `variance`."""

    adjacency: Float[Array, "N N"] = fixed()
    _eigenvalues: Float[Array, " N"] = fixed()
    _eigenvectors: Float[Array, "N N"] = fixed()
    normalized: bool = eqx.field(static=True, default=False)
    lengthscale: Parameter = scalar()
    variance: Parameter = scalar(units="y2")

    def __init__(
        self,
        adjacency: Any,
        lengthscale: Any = 1.0,
        variance: Any = 1.0,
        *,
        normalized: bool = False,
    ):
        A = _as_adjacency(adjacency)
        arrays: Any = A, *_laplacian_spectrum(A, normalized)
        self.adjacency, self._eigenvalues, self._eigenvectors = arrays
        self.lengthscale, self.variance, self.normalized = lengthscale, variance, bool(normalized)

    @abc.abstractmethod
    def _density(self, s: Array) -> Array:
        """Φ at s = lengthscale²·λ/2. It is 1 at 0."""

    def _weights(self) -> Float[Array, " N"]:
        # The graph is data: a user's own optimiser must find no gradient in it.
        eigenvalues = jax.lax.stop_gradient(self._eigenvalues)
        density = self._density(0.5 * self.lengthscale**2 * eigenvalues)
        return self.variance * density / jnp.mean(density)

    _smoothness: ClassVar[int] = 0

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """One column of node numbers, which index the rows of `adjacency`."""
        X, count = as_rows(X, name), len(self.adjacency)
        if X.shape[1] != 1:
            raise ValueError(
                f"{name} has shape {X.shape}, but must be one column of node numbers. Beside "
                "other columns, select it with Columns(kernel, [index])."
            )
        return as_codes(X, name, f"a node: a whole number from 0 to {count - 1}", count)

    def _features(self, X: Array) -> Any:
        return read_codes(X, self.variance.dtype, len(self.adjacency))

    def _rows(self, F: Any) -> Float[Array, "n N"]:
        nodes, factor = F
        return jax.lax.stop_gradient(self._eigenvectors)[nodes[:, 0]] * factor[:, None]

    def _block(self, F: Any, G: Any) -> Array:
        return matmul(self._rows(F) * self._weights(), self._rows(G).T)

    def _diagonal(self, F: Any) -> Array:
        nodes, factor = F
        squares = jax.lax.stop_gradient(self._eigenvectors) ** 2
        return matmul(squares, self._weights())[nodes[:, 0]] * factor

    def _start(self, scales: Scales) -> Self:
        # The slowest mode of a graph has a wavelength of about its width.
        xp = namespace(self._eigenvalues)
        slowest = xp.min(xp.where(self._eigenvalues > 0, self._eigenvalues, xp.inf))
        length = xp.where(slowest < xp.inf, scales.length * 2 / slowest**0.5, self.lengthscale)
        return replace(super()._start(scales), lengthscale=length.astype(self.lengthscale.dtype))


class GraphDiffusion(_OnGraph):
    """The heat kernel on a graph's nodes, in proportion to expm(−lengthscale²·L/2).

    It is the graph's analogue of `RBF`. L = D − A is the Laplacian, which is decomposed once, in
    O(N³) for N nodes. Inputs are node numbers, from 0 to N − 1.

    Args:
        adjacency: A, a symmetric `(N, N)` matrix of non-negative weights, dense or SciPy sparse.
        lengthscale: How far correlation reaches: in edges, on a grid with unit weights.
        variance: The mean of k(x, x) over all the nodes.
        normalized: Use the Laplacian D^(−½) (D − A) D^(−½).

    Example:
        ```python
        path = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
        K = jk.gram(jk.GraphDiffusion(path, lengthscale=2.0), [0, 1, 2])
        ```
    """

    # Inherited as it is, equinox would replace this constructor with one that takes the fields.
    __init__ = _OnGraph.__init__

    def _density(self, s: Array) -> Array:
        return jnp.exp(-s)


class GraphMatern(_OnGraph):
    """The Matérn kernel on a graph's nodes, in proportion to (I + lengthscale²·L/(2ν))^−ν.

    The smoothness ν = `nu` is any positive number, and is trained unless frozen. As it grows the
    kernel tends to `GraphDiffusion`, whose other arguments it shares.

    Example:
        ```python
        path = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
        K = jk.gram(jk.GraphMatern(path, lengthscale=2.0, nu=2.5), [0, 1, 2])
        ```
    """

    nu: Parameter = scalar(1.5)

    def __init__(
        self,
        adjacency: Any,
        lengthscale: Any = 1.0,
        variance: Any = 1.0,
        nu: Any = 1.5,
        *,
        normalized: bool = False,
    ):
        super().__init__(adjacency, lengthscale, variance, normalized=normalized)
        self.nu = nu

    def _density(self, s: Array) -> Array:
        return jnp.exp(-self.nu * jnp.log1p(s / self.nu))

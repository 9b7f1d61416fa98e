"""The leave-one-out error of kernel ridge regression, along a path of ridges.

Let A = K + ridge·I, and let Q span the changes of the mean. With P = A⁻¹ − A⁻¹Q(QᵀA⁻¹Q)⁻¹QᵀA⁻¹, the
error at row i is Pᵢᵢ⁻¹αᵢ, in blocks of outputs. One eigendecomposition gives A⁻¹ for every ridge.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.core.inputs import as_nonnegative
from jaxkern.covariance.matrices import dense
from jaxkern.function import KernelFunction
from jaxkern.inference.sparse import Sparse
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal, cholesky, inverse_root
from jaxkern.means import Mean, ZeroMean
from jaxkern.rkhs.ridge import affine_mean, check_regression, mean_products, without_mean
from jaxkern.rkhs.span import Span, centres_of
from jaxkern.rkhs.unknowns import Part, Parts, count
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import restored
from jaxkern.runtime.programs import program


@follows_data
def kernel_ridge_loo(
    kernel: Kernel,
    X: Any,
    y: Any,
    ridges: Any,
    *,
    mean: Mean = ZeroMean(),
    frozen: Callable[[Any], Any] | None = None,
    solver: Sparse | None = None,
) -> Float[Array, "*r"]:
    """The mean squared leave-one-out error of `kernel_ridge` for each of `ridges`.

    One eigendecomposition serves the whole path, and each ridge then costs O(n²). The mean, which
    must be linear in its free parameters, is refitted without each row. A ridge too small for
    working precision gets `inf`. With `solver=Sparse(points)` the whole path takes two passes over
    the rows, and the centres stay as each row is left out. The other arguments are those of
    `kernel_ridge`.

    Example:
        ```python
        x, ridges = jnp.linspace(0.0, 1.0, 20), jnp.logspace(-6, 1, 30)
        y = jnp.sin(6 * x) + 0.1 * jax.random.normal(jax.random.key(0), (20,))
        best = ridges[jnp.argmin(jk.kernel_ridge_loo(jk.RBF(0.3), x, y, ridges))]
        ```
    """
    f, y, parts = check_regression(kernel, X, y, mean, frozen)
    ridges = as_nonnegative(ridges, "ridges", y.dtype)
    if ridges.ndim > 1 or ridges.size == 0:
        raise ValueError(f"ridges has shape {ridges.shape}, but must be a number or a vector.")
    if y.size - y.size // len(y) < count(f, parts, Part.FREE):
        raise ValueError(
            f"y has shape {y.shape}, too few rows to refit the mean without one of them. Hold it "
            "with frozen=lambda f: f.mean."
        )
    if solver is None:
        return _path(f, y, ridges.ravel(), parts=parts).reshape(ridges.shape)
    Z = centres_of(solver, restored(f).kernel, f.centers, f._schema)
    errors = _path_in_span(f, y, ridges.ravel(), Z, parts=parts, mesh=solver.mesh)
    return errors.reshape(ridges.shape)


def _squares(products: Array, solved: Array, diagonal: Array, T: Array) -> Float[Array, ""]:
    """The sum of some rows' squared errors, from their A⁻¹[y − m, Q] and diagonal of A⁻¹."""
    (alpha, _, G), B = without_mean(products, solved, T), solved[..., 1:]
    blocks = diagonal[:, None, None] * jnp.eye(B.shape[1], dtype=B.dtype)
    blocks -= B @ jnp.linalg.inv(G) @ B.mT
    if B.shape[1] == 1 or len(G) == 0:  # the blocks are diagonal
        return jnp.sum((alpha / blocks.diagonal(0, 1, 2)) ** 2)
    return jnp.sum(jnp.linalg.solve(blocks, alpha[..., None]) ** 2)


Errors = Callable[[Any, Float[Array, "m m"], Float[Array, "r m"]], Float[Array, " r"]]
"""From some data, V and d with (M + ridge·I)⁻¹ = V diag(d) Vᵀ for each ridge: their errors."""


@eqx.filter_custom_jvp
def _along_path(M: Array, ridges: Array, data: Any, *, errors: Errors) -> Float[Array, " r"]:
    values, V = jnp.linalg.eigh(M)
    unsound = values[0] + ridges < 10 * jnp.finfo(M.dtype).eps * values[-1]
    return jnp.where(unsound, jnp.inf, errors(data, V, 1 / (values + ridges[:, None])))


@_along_path.def_jvp
def _along_path_jvp(primals: Any, tangents: Any, *, errors: Errors) -> tuple[Array, Array]:
    # Eigenvectors have no derivative where eigenvalues repeat, so factorise for each ridge.
    def plain(M: Array, ridges: Array, data: Any) -> Array:
        def one(ridge: Array) -> Array:
            root = inverse_root(cholesky(add_diagonal(M, ridge)))
            return errors(data, root, jnp.ones_like(M[:1]))[0]

        return jax.lax.map(jax.checkpoint(one), ridges)

    with jax.default_matmul_precision("highest"):
        return _along_path(*primals, errors=errors), eqx.filter_jvp(plain, primals, tangents)[1]


@program(mend="Use solver=Sparse(points), which never stores K.")
def _path(f: KernelFunction, y: Array, ridges: Array, parts: Parts) -> Float[Array, " r"]:
    mean = affine_mean(f, parts, "kernel_ridge_loo")
    _, right, T = mean.centred(y.reshape(len(y), -1))
    return _along_path(dense(mean.kernel, f.centers), ridges, (right, T), errors=_errors) / y.size


def _errors(data: Any, V: Array, inverses: Array) -> Float[Array, " r"]:
    right, T = data
    rotated = jnp.tensordot(V.T, right, 1)

    def one(d: Array) -> Array:
        solved = jnp.tensordot(V, d[:, None, None] * rotated, 1)
        return _squares(mean_products(right, solved), solved, V**2 @ d, T)

    return jax.vmap(one)(inverses)


@program(mend="Use fewer inducing points.")
def _path_in_span(
    f: KernelFunction, y: Array, ridges: Array, Z: Array, *, parts: Parts, mesh: Any
) -> Float[Array, " r"]:
    mean = affine_mean(f, parts, "kernel_ridge_loo")
    span, (_, right, T) = Span(mean.kernel, f.centers, Z, mesh), mean.centred(y.reshape(len(y), -1))
    inner, outer = span.products(right)
    return _along_path(inner, ridges, (span, right, outer, T), errors=_errors_in_span) / y.size


def _errors_in_span(data: Any, V: Array, inverses: Array) -> Float[Array, " r"]:
    """Here ridge·A⁻¹ = I − F diag(d) Fᵀ, for the features F in the basis V. The ridge cancels."""
    span, right, outer, T = data
    outer = jnp.tensordot(V.T, outer, 1)
    weights = inverses[..., None, None] * outer
    products = mean_products(right, right) - jax.vmap(mean_products, (None, 0))(outer, weights)

    def term(cross: Array, right: Array, W: Array, inverses: Array, *rest: Array) -> Array:
        F, (weights, products, T) = W @ cross, rest
        solved = right - jnp.moveaxis(weights @ F, -1, 1)
        return jax.vmap(_squares, (0, 0, 0, None))(products, solved, 1 - inverses @ F**2, T)

    return span.summed(
        term, right, (span.U @ V).T, inverses, jnp.moveaxis(weights, 1, -1), products, T
    )

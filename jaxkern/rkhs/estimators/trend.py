"""The parameters of a mean, which estimators solve for beside the coefficients, unpenalised."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.covariance.matrices import read_for
from jaxkern.function import KernelFunction
from jaxkern.inputs import as_targets
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.kernels.encoded.observed import check_rows
from jaxkern.means import Mean, mean_values
from jaxkern.parameters import cast, checked, replace
from jaxkern.rkhs.coordinates import Part, Parts, free_vector, parts_of, with_free
from jaxkern.usercode.pinning import remembering, restored


def check_regression(
    kernel: Kernel, X: Any, y: Any, mean: Mean, frozen: Callable[[Any], Any] | None
) -> tuple[KernelFunction, Float[Array, "n *p"], Parts]:
    """The function to fit, with a centre at each row of X; the targets; and each leaf's part."""
    require_kernel(kernel)
    X, schema = read_for(kernel, X)
    X = check_rows(kernel, X)
    y = as_targets(y, X)
    f = checked(KernelFunction(kernel, X, y, mean))
    parts = parts_of(f, frozen)
    if Part.PENALISED not in parts:
        raise ValueError(
            "frozen selects the coefficients, but may hold only the mean's parameters, as in "
            "frozen=lambda f: f.mean."
        )
    return remembering(f, schema), y, parts


class FreeMean(eqx.Module):
    """The mean at the centres, shaped `(n, p)`, as a function of its free parameters β."""

    function: KernelFunction
    parts: Parts = eqx.field(static=True)

    def __init__(self, function: KernelFunction, parts: Parts):
        self.function, self.parts = cast(function, function.coefficients.dtype), parts

    @property
    def kernel(self) -> Kernel:
        """The function's kernel, pinned."""
        return restored(self.function).kernel

    def start(self) -> Float[Array, " q"]:
        """The parameters that the mean was given."""
        return free_vector(self.function, self.parts, self.function.coefficients.dtype)

    def __call__(self, beta: Float[Array, " q"]) -> Float[Array, "n p"]:
        f = restored(with_free(self.function, self.parts, beta))
        return mean_values(f.mean, f.centers, f.coefficients.shape).reshape(len(f.centers), -1)

    def basis(self, beta: Float[Array, " q"]) -> tuple[Float[Array, "n p r"], Float[Array, "q r"]]:
        """Q = (∂m/∂β) T with orthonormal columns, and the constant T.

        Raw units and near-collinear columns then cost no digits. A direction that does not move
        the mean gets a column of zeros, so its parameters stay as they were given.
        """
        M = jax.jacfwd(self)(beta)
        flat = jax.lax.stop_gradient(M).reshape(M.shape[0] * M.shape[1], len(beta))
        norms = jnp.linalg.norm(flat, axis=0)
        norms = jnp.where(norms > 0, norms, 1)
        _, values, Vt = jnp.linalg.svd(flat / norms, full_matrices=False)
        T = Vt.T * jnp.where(values > 50 * jnp.finfo(M.dtype).eps, 1 / values, 0) / norms[:, None]
        return M @ T, T

    def fitted(self, beta: Float[Array, " q"], alpha: Float[Array, "n p"]) -> KernelFunction:
        """The function with these parameters and coefficients."""
        f = with_free(self.function, self.parts, beta)
        return replace(f, coefficients=alpha.reshape(f.coefficients.shape))


def padded(G: Float[Array, "r r"], T: Float[Array, "q r"]) -> Float[Array, "r r"]:
    """A matrix in the coordinates of `FreeMean.basis`, made invertible where T has zero columns."""
    return G + jnp.diag(jnp.all(T == 0, axis=0).astype(G.dtype))

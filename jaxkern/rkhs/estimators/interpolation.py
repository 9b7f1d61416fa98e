"""The function of smallest norm through given points."""

from collections.abc import Callable
from typing import Any

from jaxkern.errors import InfeasibleError, raise_if
from jaxkern.function import KernelFunction
from jaxkern.kernels.base import Kernel
from jaxkern.means import Mean, ZeroMean
from jaxkern.numerics.precision import default_tolerance
from jaxkern.rkhs.estimators.regression import fit_dense
from jaxkern.rkhs.estimators.trend import check_regression
from jaxkern.rkhs.statement import check_scalar
from jaxkern.usercode.pinning import remembering

_MESSAGE = (
    "interpolate found no function that reproduces y to within tol: equal rows of X have different "
    "y, or the kernel is too smooth for these data at working precision, or a nonlinear mean needs "
    "a better start. Use kernel_ridge for noisy data, or take a rougher kernel, a shorter "
    "lengthscale or a larger tol."
)


def interpolate(
    kernel: Kernel,
    X: Any,
    y: Any,
    *,
    mean: Mean = ZeroMean(),
    tol: float | None = None,
    frozen: Callable[[Any], Any] | None = None,
    throw: bool = True,
) -> KernelFunction:
    """Minimise αᵀKα subject to f(X) = y. The Gram matrix may be singular, and rows may repeat.

    Args:
        kernel: k.
        X: The points, of shape `(n, d)` or `(n,)`.
        y: The values, of shape `(n,)`, or `(n, p)` for p outputs.
        mean: Its parameters are solved for too, unpenalised.
        tol: The largest miss to accept, in the units of y. By default it is 1e-6 of the largest
            |y − m(X)|, and 1e-3 of it in float32.
        frozen: Selects parameters of the mean to hold, as `lambda f: f.mean`.
        throw: Whether to raise on a larger miss. Otherwise the coefficients are NaN.

    Raises:
        ConvergenceError: If the function would miss y by more than `tol`. It is a `ValueError` too.

    Example:
        ```python
        f = jk.interpolate(jk.Matern52(0.5), [0.0, 0.4, 1.0], [1.0, 3.0, 2.0])
        f(0.4)  # 3
        ```
    """
    f, y, parts = check_regression(kernel, X, y, mean, frozen)
    limits = (default_tolerance(y.dtype), 0.0) if tol is None else (0.0, check_scalar(tol, "tol"))
    found, failed, miss = fit_dense(f, y, 0.0, *limits, parts=parts)
    f = remembering(found, f._schema)
    if not throw:
        return f
    detail = lambda: f"The best one misses by {miss:.3g}."  # noqa: E731
    return raise_if(f, failed, _MESSAGE, detail=detail, error=InfeasibleError)

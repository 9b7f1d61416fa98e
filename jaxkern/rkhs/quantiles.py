"""Quantile regression with curves that do not cross (Takeuchi, Le, Sears and Smola, 2006)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.constrained.ordered import Ordered
from jaxkern.core.arrays import is_traced, namespace, to_host
from jaxkern.core.inputs import as_floats, require
from jaxkern.core.parameters import replace
from jaxkern.function import KernelFunction, evaluate
from jaxkern.kernels.base import Kernel
from jaxkern.means import ConstantMean, LinearMean, Mean, ZeroMean
from jaxkern.rkhs.constrained import Functions, optimise
from jaxkern.rkhs.regression import check_regression
from jaxkern.rkhs.statement import Solution, check_scalar
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import remembering


def _curves(f: KernelFunction) -> Array:
    return evaluate(f, f.centers).reshape(len(f.centers), -1)


def _pinball(u: Any, args: Any) -> Array:
    """τr + max(−r, 0) for each residual r, with a slack in place of the maximum."""
    (f, slack), (y, quantiles, _) = u, args
    return jnp.sum(quantiles * (y - _curves(f)) + slack)


def _inequalities(u: Any, args: Any) -> tuple[Array, Array, Array]:
    slack, (y, _, order), F = u[1], args, _curves(u[0])
    return slack, slack + y - F, jnp.diff(F[:, order], axis=1)


def _for_each(mean: Mean, y: Array, d: int, shape: tuple[int, ...]) -> Mean:
    """A built-in mean with parameters for each quantile, which start in the middle of y."""
    level = namespace(y).full(shape, y.mean(), y.dtype)
    if type(mean) is LinearMean:
        return LinearMean(np.zeros((d, *shape), y.dtype), level)
    return ConstantMean(level) if type(mean) is ConstantMean else mean


@follows_data
def quantile_regression(
    kernel: Kernel,
    X: Any,
    y: Any,
    quantiles: Any,
    penalty: Any,
    *,
    mean: Mean | None = None,
    tol: float | None = None,
    throw: bool = True,
) -> Solution:
    """Minimise Σ pinball + (penalty/2)·Σ αᵀKα, with curves that do not cross at the rows.

    It is `min_loss` on a quadratic program, in O(n³) time for each quantile.

    Args:
        kernel: The kernel of every curve.
        X: Inputs of shape `(n, d)`, or `(n,)` for one column.
        y: Targets of shape `(n,)`.
        quantiles: Different numbers between 0 and 1, in any order; or one number.
        penalty: Positive. The loss is in the units of y, so scale the kernel with them.
        mean: By default `ConstantMean()`. That and `LinearMean` get parameters for each quantile.
            Any other mean is shared by them.
        tol: As for `min_loss`.
        throw: As for `min_loss`.

    Returns:
        A `Solution` whose `KernelFunction` has a column for each quantile. Its multipliers are
        those of the gaps between neighbouring curves, of shape `(n, quantiles − 1)`.

    Example:
        ```python
        x = jnp.linspace(0.0, 1.0, 40)
        y = jnp.sin(6 * x) + x * jax.random.normal(jax.random.key(0), (40,))
        fan = jk.quantile_regression(jk.RBF(0.2), x, y, [0.1, 0.5, 0.9], 0.5).value
        lower, median, upper = jk.evaluate(fan, x).T
        ```
    """
    f, y, _ = check_regression(kernel, X, y, ZeroMean(), None)
    (n, d), quantiles = f.centers.shape, to_host(as_floats(quantiles, "quantiles", y.dtype))
    if y.size != n:
        raise ValueError(f"y has shape {y.shape}, but must be one output, of shape ({n},).")
    if quantiles.ndim > 1 or quantiles.size == 0:
        raise ValueError(f"quantiles has shape {quantiles.shape}, but must be a list of numbers.")
    require(quantiles, lambda q: (q > 0) & (q < 1), "quantiles", "between 0 and 1, such as 0.9")
    penalty, y, xp = check_scalar(penalty, "penalty"), to_host(y), namespace(quantiles)
    require(penalty, lambda value: value > 0, "penalty", "positive")
    mean = _for_each(ConstantMean() if mean is None else mean, y, d, quantiles.shape)

    levels, curves = xp.ravel(quantiles), np.zeros((n, *quantiles.shape), y.dtype)
    order = xp.argsort(levels)
    has_blocks = type(mean) in (ZeroMean, ConstantMean, LinearMean) and not is_traced(order)
    found = optimise(
        "quantile_regression",
        (KernelFunction(f.kernel, f.centers, curves, mean), curves.reshape(n, -1)),
        Functions(None, _inequalities, None),
        (_pinball, penalty),
        args=(y.reshape(n, 1), levels, order),
        tol=tol,
        throw=throw,
        method=Ordered(n, tuple(order.tolist())) if has_blocks else None,
    )
    gaps = {"equalities": None, "inequalities": found.multipliers["inequalities"][2]}  # type: ignore[index]
    return replace(found, value=remembering(found.value[0], f._schema), multipliers=gaps)

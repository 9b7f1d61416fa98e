"""Penalised empirical risk: any smooth loss, and the pinball loss of quantiles.

With g a smooth loss's gradient at the fitted values, the conditions are g + penalty·α = 0 and
(∂m/∂β)ᵀg = 0. Newton's method on those needs no inverse of K, which may be singular.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.constrained.ordered import Ordered
from jaxkern.core.arrays import is_traced, namespace, to_host
from jaxkern.core.inputs import as_floats, require
from jaxkern.core.parameters import replace
from jaxkern.core.precision import default_tolerance
from jaxkern.covariance.matrices import dense
from jaxkern.function import KernelFunction, evaluate
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.means import ConstantMean, LinearMean, Mean, ZeroMean
from jaxkern.optimise import implicit, newton
from jaxkern.optimise.implicit import unless_ran_away
from jaxkern.rkhs.constrained import Functions, optimise
from jaxkern.rkhs.ridge import FreeMean, check_regression, padded
from jaxkern.rkhs.statement import (
    RAN_AWAY,
    Solution,
    check_limits,
    check_scalar,
    checked_solution,
    flattened,
    reported,
    tolerance,
    traced_numbers,
)
from jaxkern.rkhs.unknowns import Parts
from jaxkern.runtime import status
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import remembering
from jaxkern.runtime.programs import driver, for_loop, program
from jaxkern.runtime.status import Report
from jaxkern.runtime.traces import Traced

_TOO_LARGE = "Use fewer rows or outputs."
_MESSAGES = {
    status.NON_FINITE: (
        "erm met non-finite values (NaN or inf) in the loss or its gradient. Check y and the "
        "penalty, and give a mean at which the loss is defined."
    ),
    status.OUT_OF_STEPS: (
        "erm ran out of steps. Raise max_steps or the penalty. The loss must be differentiable, "
        "and have a minimum: an intercept has none when all labels are equal."
    ),
    status.RAN_AWAY: f"erm {RAN_AWAY}",
    status.STALLED: (
        "erm stalled short of tol. The loss must be differentiable (for the hinge loss, use svm), "
        "and the penalty large enough for working precision."
    ),
}


@follows_data
def erm(
    kernel: Kernel,
    X: Any,
    y: Any,
    loss: Callable[[Array, Array], Array],
    penalty: Any,
    *,
    mean: Mean = ZeroMean(),
    frozen: Callable[[Any], Any] | None = None,
    tol: float | None = None,
    max_steps: int = 200,
    throw: bool = True,
) -> Solution:
    """Minimise Σ loss(f(xᵢ), yᵢ) + (penalty/2)·αᵀKα for a differentiable loss.

    A loss that is not convex gets a local minimum. The solution is differentiable in the data, in
    the penalty and in the kernel's hyperparameters.

    Args:
        kernel: k.
        X: The points, of shape `(n, d)` or `(n,)`.
        y: The targets, of shape `(n,)`, or `(n, p)` for p outputs, such as one-hot classes.
        loss: `loss(prediction, target)` of one row, as optax's losses are. A vector is summed.
        penalty: Positive. With the squared error, it is twice the ridge of `kernel_ridge`.
        mean: Its parameters are solved for too, unpenalised: `ConstantMean()` is an intercept.
        frozen: Selects parameters of the mean to hold, as `lambda f: f.mean`.
        tol: The largest violation of stationarity to accept, relative to the loss's gradient:
            1e-6 by default, and 1e-3 in float32.
        max_steps: The most Newton steps to take.
        throw: Whether to raise on failure. Otherwise `converged` is false, and derivatives NaN.

    Returns:
        A `Solution` whose `value` is a `KernelFunction`.

    Example:
        ```python
        x, labels = [0.0, 1.0, 2.0, 3.0], [0, 0, 1, 1]
        logit = jk.erm(jk.RBF(), x, labels, optax.sigmoid_binary_cross_entropy, 0.1).value
        ```
    """
    f, y, parts = check_regression(kernel, X, y, mean, frozen)
    row = jax.ShapeDtypeStruct(y.shape[1:], y.dtype)
    function = traced_numbers(loss, "loss", "loss(prediction, target)", row, row)
    penalty = check_scalar(penalty, "penalty", y.dtype)
    require(penalty, lambda value: value > 0, "penalty", "positive; for none, use interpolate")
    found = _erm(f, y, function, penalty, *check_limits(tol, max_steps), rows=y.size, parts=parts)
    return checked_solution(found, _MESSAGES, throw)


class _Risk(implicit.Optimum):
    """The problem in x = (α, β), flattened."""

    K: Float[Array, "n n"]
    mean: FreeMean
    function: Traced
    y: Float[Array, "n p"]
    penalty: Float[Array, ""]

    def loss(self, value: Float[Array, " p"], target: Float[Array, " p"]) -> Float[Array, ""]:
        shape = self.mean.function.coefficients.shape[1:]
        losses = self.function(value.reshape(shape), target.reshape(shape))
        return jnp.sum(flattened(losses, value.dtype))

    def split(self, x: Array) -> tuple[Float[Array, "n p"], Float[Array, " q"]]:
        return x[: self.y.size].reshape(self.y.shape), x[self.y.size :]

    def fitted(self, x: Array) -> Float[Array, "n p"]:
        alpha, beta = self.split(x)
        return self.K @ alpha + self.mean(beta)

    def per_row(self, transform: Callable[..., Any], x: Array) -> Array:
        return jax.vmap(transform(self.loss))(self.fitted(x), self.y)

    def objective(self, x: Array) -> Float[Array, ""]:
        alpha, _ = self.split(x)
        risk = jnp.sum(self.per_row(lambda loss: loss, x))
        return risk + self.penalty / 2 * jnp.sum(alpha * (self.K @ alpha))

    def conditions(self, point: Array) -> Array:
        (alpha, beta), g = self.split(point), self.per_row(jax.grad, point)
        return jnp.append(g + self.penalty * alpha, jax.vjp(self.mean, beta)[1](g)[0])

    def solve(self, point: Array, right: Array) -> Array:
        g = self.per_row(jax.grad, point)
        S = jax.hessian(lambda beta: jnp.sum(g * self.mean(beta)))(self.split(point)[1])
        return self._solve_newton(point, self.per_row(jax.hessian, point), S, right)

    def _solve_newton(
        self, x: Array, D: Float[Array, "n p p"], S: Array | None, right: Array
    ) -> Array:
        """Solve the linearised conditions, given the curvatures of the loss and of the mean."""
        size, beta = self.y.size, self.split(x)[1]
        A = (D[:, :, None, :] * self.K[:, None, :, None]).reshape(size, size)
        factors = jax.scipy.linalg.lu_factor(add_diagonal(A, self.penalty))
        d_alpha = jax.scipy.linalg.lu_solve(factors, right[:size])
        if len(beta) == 0:
            return d_alpha
        Q, T = self.mean.basis(beta)
        B = jax.scipy.linalg.lu_solve(factors, (D @ Q).reshape(size, -1))
        Q = Q.reshape(size, -1)
        G = self.penalty * Q.T @ B + (0 if S is None else T.T @ S @ T)
        # A softmax does not see a shift of all its intercepts.
        G = add_diagonal(G, jnp.finfo(G.dtype).eps ** 0.75 * jnp.max(jnp.abs(G)))
        reduced = right[size:] @ T - (right[:size] - self.penalty * d_alpha) @ Q
        change = jnp.linalg.solve(padded(G, T), reduced)
        return jnp.append(d_alpha - B @ change, T @ change)

    def model(self, x: Array, damping: Array) -> tuple[newton.Expansion, Any]:
        (alpha, beta), eps = self.split(x), float(jnp.finfo(x.dtype).eps)
        g, D = self.per_row(jax.grad, x), self.per_row(jax.hessian, x)
        values, V = jnp.linalg.eigh(jnp.where(jnp.isfinite(D), D, 0))
        # g²/loss has the units of a curvature, and is not zero where a robust loss's own is.
        losses = jnp.sum(jnp.abs(self.per_row(lambda loss: loss, x)))
        unit = jnp.sum(g**2) / losses
        unit = jnp.where(jnp.isfinite(unit) & (unit > 0), unit, self.penalty)
        values = jnp.maximum(values, 0) + (damping + eps**0.75) * unit
        right = self.conditions(x)
        d = -self._solve_newton(x, (V * values[:, None]) @ V.mT, None, right)
        value, slope = jax.jvp(self.objective, (x,), (d,))

        rounding = 10 * eps * jnp.max(values) * jnp.max(jnp.abs(self.fitted(x)))
        scale = jnp.max(jnp.abs(g)) + 10 * rounding / default_tolerance(x.dtype)
        miss = jnp.max(jnp.abs(right[: g.size]))
        if len(beta) > 0:
            along_mean = jnp.tensordot(g, self.mean.basis(beta)[0], 2) / g.size**0.5
            miss = jnp.maximum(miss, jnp.max(jnp.abs(along_mean)))
        terms = jnp.abs(self.K) @ jnp.abs(alpha) + jnp.abs(self.mean(beta))
        forces = jnp.abs(g) + self.penalty * jnp.abs(alpha)
        roundoff = 10 * eps * (losses + jnp.sum(forces * terms))
        residual = miss / jnp.where(scale > 0, scale, 1)
        return newton.Expansion(value, slope, residual, roundoff), (x, d)

    def arc(self, step: tuple[Array, Array], t: Array) -> tuple[Array, Array]:
        x, d = step
        return x + t * d, self.objective(x + t * d)


@program(mend=_TOO_LARGE)
def _risk(
    f: KernelFunction, y: Array, function: Traced, penalty: Array, *, parts: Parts
) -> tuple[_Risk, Array]:
    mean, y = FreeMean(f, parts), y.reshape(len(y), -1)
    start = jnp.append(jnp.zeros(y.size, y.dtype), mean.start())
    return _Risk(dense(mean.kernel, f.centers), mean, function, y, penalty), start


@program
def _objective(risk: _Risk, x: Array) -> Array:
    return risk.objective(x)


@driver(mend=_TOO_LARGE, dense=True)
def _erm(
    f: KernelFunction,
    y: Array,
    function: Traced,
    penalty: Array,
    tol: Array | None,
    max_steps: Array,
    *,
    parts: Parts,
) -> tuple[Solution, Report]:
    risk, start = _risk(f, y, function, penalty, parts=parts)
    limits = tolerance(tol, y.dtype), max_steps
    held, start = implicit.constant(risk), to_host(start)
    x, report = newton.minimise(held, start, *limits, damping=0, least_damping=1e-3)
    report = unless_ran_away(report, for_loop(_objective, held), x, start, y.size)
    alpha, beta = risk.split(implicit.differentiable(risk, x, report.converged))
    return reported(risk.mean.fitted(beta, alpha), report)


# Quantile curves that do not cross (Takeuchi, Le, Sears and Smola, 2006).


def _curves(f: KernelFunction) -> Array:
    return evaluate(f, f.centers).reshape(len(f.centers), -1)


def _pinball(u: Any, args: Any) -> Array:
    """τr + max(−r, 0) for each residual r, with a slack in place of the maximum."""
    (f, slack), (y, quantiles, _) = u, args
    return jnp.sum(quantiles * (y - _curves(f)) + slack)


def _inequalities(u: Any, args: Any) -> tuple[Array, Array, Array]:
    (f, slack), (y, _, order) = u, args
    F = _curves(f)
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
    f, y, _ = check_regression(kernel, X, y, ZeroMean() if mean is None else mean, None)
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

"""Further rows for a posterior, without starting again."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array

from jaxkern.covariance.matrices import check_like, dense, diagonal
from jaxkern.gp.inference.base import TOO_LARGE, Conditioned
from jaxkern.gp.inference.exact import Exact, Factorised
from jaxkern.gp.inference.sparse.method import Induced
from jaxkern.gp.inference.state_space import Smoothed, StateSpace
from jaxkern.gp.posterior import Posterior, require_posterior
from jaxkern.gp.regression import GP
from jaxkern.inputs import as_targets
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.linalg.cholesky import add_diagonal, cholesky, pivots_hold
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.programs import program
from jaxkern.parameters import replace

_AFRESH = "Call condition(posterior.model, X, y) on all the rows."


@functools.singledispatch
def _extend(state: Conditioned, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Any:
    raise ValueError(
        "update extends the factorisation of Exact, Sparse or StateSpace, but this posterior's "
        f"inference method keeps none. {_AFRESH}"
    )


@_extend.register(Factorised)
def _extend_factor(
    state: Factorised, kernel: Kernel, X: Array, residual: Array, noise: Array
) -> Factorised:
    centers, noises = jnp.vstack([state.centers, X]), jnp.concatenate([state.noise, noise])
    cross, own = dense(kernel, X, state.centers), noise + state.jitter
    w = state.whiten(cross)
    schur = add_diagonal(dense(kernel, X), own) - matmul(w, w.T)

    def border() -> Factorised:
        # The factor gains the rows [w, L], and α the solution of the Schur complement's system.
        L = cholesky(schur)
        new = cho_solve((L, True), residual - matmul(cross, state.coefficients))
        shift = solve_triangular(state.upper.T, matmul(w.T, new), lower=True, trans=1)
        upper = jnp.block([[state.upper, w.T], [jnp.zeros_like(w), L.T]])
        alpha = jnp.vstack([state.coefficients - shift, new])
        return Factorised(centers, alpha, state.jitter, upper, noises)

    def afresh() -> Factorised:
        old = matmul(state.upper.T, matmul(state.upper, state.coefficients))
        return Exact()._condition(kernel, centers, jnp.vstack([old, residual]), noises)

    pivots = jnp.diagonal(cholesky(jax.lax.stop_gradient(schur)))
    return jax.lax.cond(pivots_hold(pivots, diagonal(kernel, X) + own), border, afresh)


@_extend.register(Induced)
def _extend_inducing(
    state: Induced, kernel: Kernel, X: Array, residual: Array, noise: Array
) -> Induced:
    # In the coordinates that whiten q(u), the new rows are a Bayesian linear regression.
    scale = jax.lax.rsqrt(noise)[:, None]
    A = matmul(dense(kernel, X, state.centers), state.whitener)
    B = scale * matmul(A, state.root)
    L = cholesky(add_diagonal(matmul(B.T, B), 1))
    step = cho_solve((L, True), matmul(B.T, scale * (residual - matmul(A, state.values))))
    values = state.values + matmul(state.root, step)
    return replace(
        state,
        coefficients=matmul(state.whitener, values),
        jitter=jnp.where(jnp.isnan(values).any(), jnp.nan, state.jitter),
        root=solve_triangular(L, state.root.T, lower=True).T,
        values=values,
    )


@_extend.register(Smoothed)
def _extend_series(
    state: Smoothed, kernel: Kernel, X: Array, residual: Array, noise: Array
) -> Smoothed:
    old, new = (state.centers, state.residual, state.noise), (X, residual, noise)
    return StateSpace()._condition(kernel, *map(jnp.concatenate, zip(old, new, strict=True)))


@program(mend=TOO_LARGE)
def _update(posterior: Any, X: Array, y: Array, y_variance: Array | None) -> Conditioned:
    return _extend(posterior._state, *posterior.model._problem(X, y, y_variance))


def update(posterior: Posterior, /, X_new: Any, y_new: Any, *, y_variance: Any = None) -> Posterior:
    """The posterior given further rows too. It equals `condition` on all the rows.

    With `Exact` it extends the Cholesky factor, in O(n²) for each new row, and factorises afresh
    only if the new rows call for more jitter. With `Sparse` it costs O(m³) and needs none of the
    old rows, and with `StateSpace` it filters again in O(n). The hyperparameters are held.

    Args:
        posterior: The result of `condition` or `update`, for a `GP`.
        X_new: The new inputs, of shape `(k, d)`, or `(k,)` for one column.
        y_new: The new targets, with as many outputs as before.
        y_variance: The known noise variance of each new row, which is added to the model's.

    Example:
        ```python
        posterior = jk.condition(jk.GP(jk.RBF(), noise_variance=0.1), [0.0, 1.0], [0.3, -0.2])
        posterior = jk.update(posterior, [2.0], [0.1])
        ```
    """
    require_posterior(posterior)
    model, state = posterior.model, posterior._state
    if posterior._others is not None:
        raise ValueError(
            "posterior is a component, but data bear on the whole sum. Update the posterior that "
            "it came from, and take the component of the result."
        )
    if not isinstance(model, GP):
        raise ValueError(
            f"update needs the posterior of a GP. In a {type(model).__name__}, new rows move the "
            f"approximation at every old one. {_AFRESH}"
        )
    X = check_like(model.kernel, X_new, state.centers, "X_new", "the training inputs")
    y = as_targets(y_new, X, "y_new")
    if y.size != len(y) * state.coefficients.shape[1]:
        raise ValueError(
            f"y_new has shape {y.shape}, but must have the outputs that were conditioned on: "
            f"shape {(len(y), *posterior._output_shape)}."
        )
    state = _update(posterior, *model._check_data(X, y, y_variance))
    return replace(posterior, _state=state.checked())

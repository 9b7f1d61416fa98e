"""Ridge regression on explicit features, in its primal and its dual form."""

import collections
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from jaxkern.core.frames import require_same_rows
from jaxkern.core.inputs import as_inputs, as_targets
from jaxkern.core.parameters import cast
from jaxkern.core.precision import safe_sqrt
from jaxkern.kernels.dot_product import Polynomial
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.rkhs.statement import check_scalar
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.programs import program

_MAX_FEATURES = 1_000_000
_MEND = "Use the Polynomial kernel, which never forms them."


@follows_data(rounds=False)
def linear_ridge(X: Any, y: Any, ridge: Any, *, form: str = "auto") -> Float[Array, "d *p"]:
    """Minimise ‖Xθ − y‖² + ridge·‖θ‖². At a ridge of zero, give the minimiser of smallest norm.

    Args:
        X: The features, of shape `(n, d)` or `(n,)`.
        y: The targets, of shape `(n,)` or `(n, p)`.
        ridge: Zero or positive.
        form: `"primal"` is θ = (XᵀX + ridge·I)⁻¹Xᵀy, `"dual"` is θ = Xᵀ(XXᵀ + ridge·I)⁻¹y, and
            `"auto"` picks the smaller system. An ill-conditioned one is solved by the SVD of X.

    Example:
        ```python
        theta = jk.linear_ridge([[1.0, 1.0]], [2.0], 0.0)  # [1, 1]
        ```
    """
    require_same_rows(X=X, y=y)
    X = as_inputs(X)
    y, ridge = as_targets(y, X), check_scalar(ridge, "ridge", X.dtype)
    if form not in ("auto", "primal", "dual"):
        raise ValueError(f"form is {form!r}, but must be 'auto', 'primal' or 'dual'.")
    dual = form == "dual" or form == "auto" and X.shape[0] < X.shape[1]
    return _solve(X, y, ridge, dual=dual)


@program(mend="Use form='auto', or a smaller X.")
def _solve(X: Array, y: Array, ridge: Array, dual: bool) -> Array:
    G = add_diagonal(X @ X.T if dual else X.T @ X, ridge)
    pivots = jnp.diagonal(jnp.linalg.cholesky(jax.lax.stop_gradient(G)))
    sound = jnp.all(pivots**2 > jnp.finfo(X.dtype).eps ** 0.4 * jnp.diagonal(G))

    def by_cholesky() -> Array:
        # Under vmap both branches run, and a NaN here would reach the other's gradient.
        factor = jnp.linalg.cholesky(jnp.where(sound, G, jnp.eye(len(G), dtype=G.dtype))), True
        if dual:
            alpha = cho_solve(factor, y)
            return X.T @ (alpha + cho_solve(factor, y - X @ (X.T @ alpha) - ridge * alpha))
        theta = cho_solve(factor, X.T @ y)
        return theta + cho_solve(factor, X.T @ (y - X @ theta) - ridge * theta)

    def by_svd() -> Array:
        n, d = X.shape
        root = safe_sqrt(ridge) * jnp.eye(min(n, d), dtype=X.dtype)
        stacked = jnp.hstack([X, root]) if n < d else jnp.vstack([X, root])
        inverse = jnp.linalg.pinv(stacked, rtol=10 * jnp.finfo(X.dtype).eps * min(n, d) ** 0.5)
        inverse = inverse[:d, :n]
        theta = inverse @ y
        # This term is zero, and carries the derivative at a ridge of zero, which √ridge loses.
        return theta - jnp.where(ridge > 0, 0, ridge) * (inverse @ (inverse.T @ theta))

    return jax.lax.cond(sound, by_cholesky, by_svd)


@follows_data(rounds=False)
def polynomial_features(
    X: Any, degree: int, offset: Any = 1.0, variance: Any = 1.0
) -> Float[Array, "n features"]:
    """The features Φ for which ΦΦᵀ is `gram(Polynomial(degree, offset, variance), X)`.

    They are the monomials of the d columns up to `degree`, from the constant upwards, each times
    the root of its multinomial weight. There are C(d + degree, degree), and a million at most.

    Example:
        ```python
        jk.polynomial_features([2.0], 2)  # [[1, 2√2, 4]]
        ```
    """
    kernel, X = Polynomial(degree, offset, variance), as_inputs(X)
    features = math.comb(X.shape[1] + kernel.degree, kernel.degree)
    if features > _MAX_FEATURES:
        raise ValueError(
            f"degree {degree} on X of shape {X.shape} makes {features:,} features, but the limit "
            f"is {_MAX_FEATURES:,}. {_MEND}"
        )
    return _features(kernel, X)


@program(mend=_MEND)
def _features(kernel: Polynomial, X: Array) -> Array:
    kernel, degree = cast(kernel, X.dtype), kernel.degree
    # (x·z + offset)^degree is a plain power of the inner product of (√offset, x).
    root = jnp.sqrt(jnp.asarray(kernel.offset, X.dtype))
    extended = jnp.hstack([jnp.broadcast_to(root, (len(X), 1)), X])
    terms = list(itertools.combinations_with_replacement(range(extended.shape[1]), degree))
    repeats = (math.prod(map(math.factorial, collections.Counter(t).values())) for t in terms)
    weights = jnp.asarray([math.sqrt(math.factorial(degree) // r) for r in repeats], X.dtype)
    factors = (extended[:, columns] for columns in np.array(terms).T)
    return functools.reduce(jnp.multiply, factors, jnp.sqrt(kernel.variance) * weights)

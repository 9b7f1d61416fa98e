"""Standard errors for anything that depends on a solution, by Laplace's method.

The objective is read as a negative log posterior. Its Gaussian at the solution, within the
linearised equalities, has for covariance the leading block of the inverse of the Karush-Kuhn-Tucker
matrix: the one that the solution's derivative solves with.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxkern.constrained.sqp import ConstrainedOptimum
from jaxkern.core.errors import unless
from jaxkern.core.parameters import replace
from jaxkern.prediction import Prediction
from jaxkern.rkhs.statement import flattened, shaped_like
from jaxkern.rkhs.unknowns import Stacked
from jaxkern.runtime.programs import program
from jaxkern.runtime.traces import Traced

NO_VARIANCE = (
    "min_loss found a solution, but no variance for its quantities: within the equalities the "
    "objective does not curve upwards there, or a quantity or its slope is not finite. The loss "
    "must be a smooth negative log likelihood. Leave out quantities to get the solution alone."
)


@program(mend="Ask for fewer quantities, or use fewer centres.")
def predicted(
    optimum: ConstrainedOptimum, solution: tuple, converged: Array, g: Traced, stated: Stacked
) -> tuple[Any, Bool[Array, ""]]:
    """A `Prediction` for each array that g returns, and whether any has failed."""
    (x, multipliers), point = solution, optimum.point
    is_equality = np.arange(len(multipliers)) < optimum.problem.sizes.equalities
    within = replace(optimum, point=point._replace(active=is_equality))  # type: ignore[arg-type]

    def values(x: Array) -> Array:
        return flattened(g(stated.unknowns.decode(x), stated.args), x.dtype)

    def variance_along(slope: Array) -> Array:
        variance = slope @ within.solve(solution, (slope, 0 * multipliers))[0]
        # Where the objective is flat, only the solver's regularisation keeps the variance finite.
        flat = jnp.sum((slope * point.columns) ** 2) / point.unit / jnp.finfo(x.dtype).eps ** 0.9
        return jnp.where(variance > flat, jnp.inf, jnp.maximum(variance, 0))

    mean, variance = values(x), jax.vmap(variance_along)(jax.jacrev(values)(x))
    failed = jnp.isnan(mean + variance).any()
    moments = shaped_like(g, mean), shaped_like(g, unless(~converged, variance))
    return jax.tree.map(Prediction, *moments), failed & converged

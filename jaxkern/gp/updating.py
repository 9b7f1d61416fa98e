"""Further rows for a posterior, without starting again."""

from typing import Any

from jaxkern.covariance.matrices import check_like
from jaxkern.gp.inference.base import AFRESH, TOO_LARGE, Conditioned
from jaxkern.gp.model import Data
from jaxkern.gp.posterior import Posterior, require_posterior
from jaxkern.gp.regression import GP
from jaxkern.inputs import as_targets
from jaxkern.numerics.execution.programs import program
from jaxkern.parameters import replace
from jaxkern.usercode.pinning import restored, unpinned


@program(mend=TOO_LARGE)
def _update(posterior: Any, data: Data) -> Conditioned:
    model = posterior.model
    return model.inference._update(posterior._state, *model._problem(data))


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
            f"approximation at every old one. {AFRESH}"
        )
    X = check_like(model.kernel, X_new, state.centers, "X_new", "the training inputs")
    y = as_targets(y_new, X, "y_new")
    if y.size != len(y) * state.coefficients.shape[1]:
        raise ValueError(
            f"y_new has shape {y.shape}, but must have the outputs that were conditioned on: "
            f"shape {(len(y), *posterior._output_shape)}."
        )
    state = _update(restored(posterior), model._check_data(X, y, y_variance))
    return replace(posterior, _state=unpinned(state).checked())

"""Further rows for a posterior, without starting again."""

import math
from typing import Any

from jaxkern.covariance.matrices import conformed
from jaxkern.data.schema import Schema
from jaxkern.gp.gaussian import Gaussian
from jaxkern.gp.inference.base import AFRESH, TOO_LARGE, Conditioned
from jaxkern.gp.model import Data
from jaxkern.gp.posterior import Posterior, require_posterior
from jaxkern.inputs import as_array, without_gaps
from jaxkern.kernels.encoded.functionals import Slots, joined, slots_of
from jaxkern.numerics.execution.programs import program
from jaxkern.parameters import replace
from jaxkern.usercode.pinning import restored, unpinned


@program(mend=TOO_LARGE)
def _update(posterior: Any, data: Data, *, slots: Slots) -> Conditioned:
    model, state = posterior.model, posterior._state
    if slots != posterior._slots:  # the old rows get the new rows' slots, unused
        centers = model._view(model._unviewed(state.centers, posterior._slots), slots)[1]
        if model._block > 1:
            centers = centers.at[:, -model._block :].set(state.centers[:, -model._block :])
        state = replace(state, centers=centers)
    return model._update(state, data, slots)


def update(
    posterior: Posterior, /, X_new: Any, y_new: Any, *, y_variance: Any = None, where: Any = None
) -> Posterior:
    """The posterior given further rows too. It equals `condition` on all the rows.

    With `Exact` it extends the Cholesky factor, in O(n²) for each new row, and factorises afresh
    only if the new rows call for more jitter. With `Sparse` it costs O(m³) and needs none of the
    old rows, and with `StateSpace` it filters again in O(n). The hyperparameters are held.

    Args:
        posterior: The result of `condition` or `update`, for a `GP` or a `MultiOutputGP`.
        X_new: The new inputs, of shape `(k, d)`, or `(k,)` for one column.
        y_new: The new targets, with as many outputs as before.
        y_variance: The known noise variance of each new row, which is added to the model's.
        where: Which of the new targets count.

    Example:
        ```python
        posterior = jk.condition(jk.GP(jk.RBF(), noise_variance=0.1), [0.0, 1.0], [0.3, -0.2])
        posterior = jk.update(posterior, [2.0], [0.1])
        ```
    """
    require_posterior(posterior)
    model = posterior.model
    if posterior._others is not None:
        raise ValueError(
            "posterior is a component, but data bear on the whole sum. Update the posterior that "
            "it came from, and take the component of the result."
        )
    if not isinstance(model, Gaussian):
        raise ValueError(
            f"update needs the posterior of a GP. In a {type(model).__name__}, new rows move the "
            f"approximation at every old one. {AFRESH}"
        )
    if posterior._trend is not None:
        raise ValueError(f"update cannot move the coefficients of a Trend. {AFRESH}")
    X = model._check_rows(posterior._schema.numbers(X_new, "X_new"), "X_new")
    X = conformed(X, posterior._inputs, "X_new", "the training inputs")
    y, shape = as_array(y_new, "y_new"), (len(X), *posterior._output_shape)
    if y.shape[:1] != shape[:1] or y.size != math.prod(shape):
        raise ValueError(
            f"y_new has shape {y.shape} and X_new has shape {X.shape}, but y_new must have those "
            f"rows, and the outputs that were conditioned on: shape {shape}."
        )
    if where is None:
        without_gaps(y, None, "y_new")
    pinned, data = restored(posterior), model._check_targets(X, y, y_variance, where)
    pinned.model._check_problem(data)
    slots = joined(posterior._slots, slots_of(X))
    state = _update(pinned, data, slots=slots)
    columns, rows = posterior._schema.columns, posterior._schema.rows
    schema = Schema(columns, rows and data.rows and rows + data.rows)
    return replace(posterior, _state=unpinned(state).checked(), _slots=slots, _schema=schema)

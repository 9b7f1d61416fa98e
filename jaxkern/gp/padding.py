"""Small problems are padded on the host, exactly, so that neighbouring sizes share programs.

Results are cut back before a user sees them. Larger problems, and traced ones, are left alone.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxkern.gp.inference.base import Conditioned
from jaxkern.gp.model import Data, Model
from jaxkern.gp.posterior import Posterior
from jaxkern.host import on_host, to_device, to_host
from jaxkern.numerics.execution.tiles import SMALL, pad_rows, shared_size
from jaxkern.parameters import replace
from jaxkern.prediction import Prediction


def padded_data(model: Model, data: Data) -> Data:
    """The data with further rows that `where` leaves out, if the model can take them."""
    if len(data.X) > SMALL or not model._pads or not on_host(model, data):
        return data
    n, size = len(data.X), shared_size(len(data.X))
    X, y, y_variance = jax.tree.map(
        lambda rows: pad_rows(rows, size) if rows.ndim else rows, to_host(data[:3])
    )
    return Data(X, y, y_variance, np.arange(size) < n)


def cropped_state(state: Any, data: Data) -> Conditioned:
    """The posterior's state for `padded_data`, as it would be without the padding."""
    return state if data.where is None else state._cropped(int(data.where.sum()))


def padded_queries(source: Any, X: Array) -> tuple[Any, Any]:
    """A prior or a posterior that predicts the same, and the queries with further rows."""
    if isinstance(source, Posterior):
        n = len(source._state.centers)
        if n > SMALL or not source._state._pads or not on_host(source, X):
            return source, X
        state: Any = source._state
        source = replace(source, _state=state._padded(shared_size(n)))
    if len(X) > SMALL or not on_host(source, X):
        return source, X
    return source, pad_rows(to_host(X), shared_size(len(X)))


def cropped_rows(prediction: Prediction, m: int) -> Prediction:
    """The first m rows of a prediction that has no covariance."""
    if len(prediction.mean) == m:
        return prediction
    return to_device(jax.tree.map(lambda rows: rows[:m], to_host(prediction)))

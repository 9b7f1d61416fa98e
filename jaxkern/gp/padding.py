"""Small problems are padded on the host, exactly, so that neighbouring sizes share programs.

Results are cut back before a user sees them. Larger problems, and traced ones, are left alone.
"""

from typing import Any

import jax
import numpy as np

from jaxkern.gp.model import Data, Model
from jaxkern.gp.posterior import Posterior
from jaxkern.host import on_host, to_device, to_host
from jaxkern.kernels.encoded.functionals import Observations, Rows
from jaxkern.numerics.execution.tiles import SMALL, pad_rows, shared_size
from jaxkern.parameters import replace
from jaxkern.prediction import Prediction


def _is_small(X: Rows, *others: Any) -> bool:
    return len(X) <= SMALL and not isinstance(X, Observations) and on_host(X, others)


def _padded(tree: Any, size: int) -> Any:
    return jax.tree.map(lambda rows: pad_rows(rows, size) if rows.ndim else rows, to_host(tree))


def padded_data(model: Model, data: Data) -> Data:
    """The data with further rows that `where` leaves out, if the model can take them."""
    if not model._pads or not _is_small(data.X, model, data):
        return data
    n, size = len(data.X), shared_size(len(data.X))
    padded, real = _padded(data, size), np.arange(size) < n
    return padded._replace(where=real if data.where is None else real & padded.where)


def padded_queries(source: Any, X: Rows, y_variance: Any) -> tuple[Any, ...]:
    """A prior or a posterior that predicts the same, and the queries with further rows."""
    if isinstance(source, Posterior):
        n = len(source._state.centers)
        if (
            n > SMALL
            or not source._state._pads
            or source.model._block > 1
            or not on_host(source, X)
        ):
            return source, X, y_variance
        state: Any = source._state
        source = replace(source, _state=state._padded(shared_size(n)))
    if not _is_small(X, source, y_variance):
        return source, X, y_variance
    return source, *_padded((X, y_variance), shared_size(len(X)))


def cropped_rows(prediction: Prediction, m: int) -> Prediction:
    """The first m rows of a prediction that has no covariance."""
    if len(prediction._known.mean) == m:
        return prediction
    return to_device(to_host(prediction)._map_rows(lambda rows: rows[:m]))

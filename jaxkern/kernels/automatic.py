"""A kernel for any table."""

from typing import Any

import numpy as np

from jaxkern.core.arrays import namespace, to_host
from jaxkern.core.columns import Column
from jaxkern.core.frames import read
from jaxkern.core.inputs import as_rows
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.categorical import Categorical
from jaxkern.kernels.stationary import Matern52
from jaxkern.kernels.wrappers import Columns
from jaxkern.runtime.float64 import follows_data


@follows_data
def kernel_for(X: Any) -> Kernel:
    """`Matern52` on the numbers and dates of a table, times `Categorical` on its categories.

    Each column has a lengthscale of its own, which starts from its spread and which `fit` learns.
    The kernel names a frame's columns, so it can be fitted on a table that has others too.

    Example:
        ```python
        import pandas as pd

        X = pd.DataFrame({"area": [50.0, 80.0, 65.0], "district": ["north", "east", "south"]})
        gp = jk.GP(jk.kernel_for(X), jk.ConstantMean())
        ```
    """
    rows, schema = read(X)
    rows = to_host(as_rows(rows))
    columns = schema.columns or (Column(None),) * rows.shape[1]
    keys = [column.name or j for j, column in enumerate(columns)]
    numbers = [j for j, column in enumerate(columns) if not column.categories]
    labels = [j for j, column in enumerate(columns) if column.categories]
    # Two typical rows are then about one lengthscale apart, however many columns there are.
    parts: list[Kernel] = []
    if numbers:
        values = rows[:, np.array(numbers)].astype(float)
        spread = (values - values[0]).std(axis=0) * len(columns) ** 0.5
        smooth = Matern52(namespace(spread).where(spread > 0, spread, 1))
        is_whole = not labels and not all(schema.names or [None])
        parts.append(smooth if is_whole else Columns(smooth, [keys[j] for j in numbers]))
    if labels:
        counts = [len(columns[j].categories) for j in labels]
        each = Categorical(counts, np.full(len(labels), float(len(columns))))
        parts.append(Columns(each, [keys[j] for j in labels]))
    return parts[0] if len(parts) == 1 else parts[0] * parts[1]

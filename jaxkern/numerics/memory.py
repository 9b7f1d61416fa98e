"""The refusal of a dense problem that cannot fit in memory."""

from typing import Any

import jax
import numpy as np
import psutil

GP_MEND = (
    "Use inference=Iterative(), which never stores the matrix, or inference=Sparse(points), "
    "or fewer rows."
)


def require_memory(
    rows: int, columns: int, dtype: Any, *, copies: float, mend: str = GP_MEND
) -> None:
    """Refuse, from shapes alone, work that holds `copies` matrices of this size at once."""
    needed = copies * rows * columns * np.dtype(dtype).itemsize
    # The CPU backend keeps no statistics: its limit is the machine's.
    statistics = jax.local_devices()[0].memory_stats() or {}
    limit = statistics.get("bytes_limit", psutil.virtual_memory().total)
    if needed > limit:
        raise ValueError(
            f"A dense {rows:,} × {columns:,} problem needs about {needed / 1e9:,.0f} GB, and this "
            f"device has {limit / 1e9:,.0f} GB. {mend}"
        )

"""One BLAS thread for the host's loops on small matrices.

NumPy and SciPy each have a pool of BLAS threads, XLA has its own, and idle BLAS threads spin. A
loop that passes from one to another then waits for a core longer than it computes.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController

SHARED_FROM = 1000  # rows, from which a factorisation gains more from threads than they cost

_pools = functools.cache(lambda: ThreadpoolController().select(user_api="blas"))
_lock, _users = threading.Lock(), list[Any]()


@contextlib.contextmanager
def threads_for(rows: int) -> Iterator[None]:
    """Hold BLAS to one thread if the matrices are small. The last to leave restores the setting."""
    if rows >= SHARED_FROM:
        yield
        return
    with _lock:
        _users.append(_users[0] if _users else _pools().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            limit = _users.pop()
            if not _users:
                limit.restore_original_limits()

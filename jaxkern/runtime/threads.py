"""Few BLAS threads for the host's loops.

NumPy and SciPy each have a pool of BLAS threads, XLA has its own, and idle BLAS threads spin. A
loop that passes from one to another then waits for a core longer than it computes.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

SHARED_FROM = 1000  # rows, from which a factorisation gains more from threads than they cost

_pools = functools.cache(lambda: ThreadpoolController().select(user_api="blas"))
_lock, _holders, _given = threading.Lock(), list[Any](), dict[Any, int]()


@contextlib.contextmanager
def _one_thread(pools: list[Any]) -> Iterator[None]:
    """The last to leave a pool restores its setting."""
    with _lock:
        for pool in set(pools) - set(_holders):
            _given[pool] = pool.num_threads
            pool.set_num_threads(1)
        _holders.extend(pools)
    try:
        yield
    finally:
        with _lock:
            for pool in pools:
                _holders.remove(pool)
                if pool not in _holders:
                    pool.set_num_threads(_given[pool])


def threads_for(rows: int) -> contextlib.AbstractContextManager[None]:
    """Hold BLAS to one thread if the matrices are small."""
    return _one_thread(_pools().lib_controllers if rows < SHARED_FROM else [])


def threads_for_lapack() -> contextlib.AbstractContextManager[None]:
    """Leave the cores to SciPy's pool, if NumPy has one of its own."""
    pools = _pools().lib_controllers
    return _one_thread([pool for pool in pools if "numpy" in Path(pool.filepath).parent.name])

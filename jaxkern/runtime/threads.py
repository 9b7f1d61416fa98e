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
_BUFFERED = 10_000  # columns that fit in a thread's buffer. With AVX-512, 11,000 do not.
SAFE_TO_FACTORISE = int(_BUFFERED * 2**0.5)  # rows, on any number of threads

_pools = functools.cache(lambda: ThreadpoolController().select(user_api="blas"))
_lock = threading.Lock()


def _set(pool: Any, count: int) -> None:
    # threadpoolctl gives OpenBLAS to the first thread that sets it, and ignores all others from
    # then on. That right is left for the user to take.
    getattr(pool, "_real_set_num_threads", pool.set_num_threads)(count)


@contextlib.contextmanager
def _one_thread(pools: list[Any]) -> Iterator[None]:
    """Whoever lowers a pool restores it, since a setting may be a thread's or the process's."""
    with _lock:
        given = {pool: count for pool in pools if (count := pool.num_threads or 1) > 1}
        for pool in given:
            _set(pool, 1)
    try:
        yield
    finally:
        with _lock:
            for pool, count in given.items():
                if pool.num_threads == 1:  # or else the user has set it since
                    _set(pool, count)


def threads_for(rows: int) -> contextlib.AbstractContextManager[None]:
    """Hold BLAS to one thread if the matrices are small."""
    return _one_thread(_pools().lib_controllers if rows < SHARED_FROM else [])


def threads_for_lapack() -> contextlib.AbstractContextManager[None]:
    """Leave the cores to SciPy's pool, if NumPy has one of its own."""
    pools = _pools().lib_controllers
    return _one_thread([pool for pool in pools if "numpy" in Path(pool.filepath).parent.name])


def threads_to_factorise(rows: int) -> contextlib.AbstractContextManager[None]:
    """Hold OpenBLAS to one thread where its threaded `syrk`, inside `potrf`, would crash.

    Of t threads, one takes rows/√t columns, and copies them to a buffer of a fixed size.
    """
    if rows <= _BUFFERED:
        return contextlib.nullcontext()
    pools = _pools().select(internal_api="openblas").lib_controllers
    return _one_thread([pool for pool in pools if rows > _BUFFERED * pool.num_threads**0.5])

"""Runs each library in a process of its own, times it, and prints the ratios."""

import concurrent.futures
import multiprocessing
import os
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil


def dataset(name):
    """A reference data set, from the folder that JAXKERN_DATA names."""
    path = Path(os.environ.get("JAXKERN_DATA", "data")) / f"{name}.csv"
    if not path.exists():
        raise SystemExit(f"{name}.csv is not in the folder that JAXKERN_DATA names.")
    return pd.read_csv(path)


def measure(run, repeats=5):
    """The first call's time and value, and the median of later calls. `run` must block."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        value = run()
        times.append(time.perf_counter() - began)
    return {"value": value, "first": times[0], "seconds": statistics.median(times[1:] or times)}


def _with_peak(function, args):
    result = function(*args)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result | {"peak MB": peak / (1e6 if sys.platform == "darwin" else 1e3)}


def isolated(function, *args, limit=None):
    """`function(*args)`, a dict, from a fresh process, with that process's peak memory added.

    The function imports its library itself, and jaxkern's turn on `jax_enable_x64` themselves.
    After `limit` seconds it is stopped, so that its time is a lower bound.
    """
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
        try:
            return pool.submit(_with_peak, function, args).result(limit)
        except TimeoutError:
            for worker in multiprocessing.active_children():
                for child in psutil.Process(worker.pid).children(recursive=True):
                    child.kill()
                worker.kill()
            return {"seconds": limit, "stopped": True}


def report(title, results, rtol=None):
    """Print `{name: result}` with times relative to the first, whose value all must share."""
    ours = next(iter(results.values()))
    for name, result in results.items():
        if rtol is not None and result.get("value") is not None:
            expected = np.asarray(ours["value"])
            atol = rtol * np.max(np.abs(expected))
            np.testing.assert_allclose(result["value"], expected, rtol, atol, err_msg=name)
    table = pd.DataFrame(results.values(), index=list(results)).drop(
        columns="value", errors="ignore"
    )
    table.insert(0, "ratio", table["seconds"] / ours["seconds"])
    print(f"\n{title}\n{table.to_string(float_format='{:.6g}'.format, na_rep='')}", flush=True)

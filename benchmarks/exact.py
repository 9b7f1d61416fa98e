"""Exact Gaussian processes beside GPyTorch, GPJax, tinygp, scikit-learn and bare LAPACK."""

import argparse

import numpy as np
import scipy.linalg

from benchmarks.harness import dataset, isolated, measure, report
from benchmarks.peers import LIBRARIES, Jaxkern


def problem(n, d=8):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    return (
        X,
        np.sin(X).sum(axis=1) + 0.3 * rng.normal(size=n),
        np.linspace(0.7, 1.4, d) * d**0.5,
        0.1,
    )


def repeats(n):
    return 200 if n <= 100 else 5 if n <= 2000 else 3 if n <= 4000 else 1


def gradient(name, n, d=8):
    library = LIBRARIES[name](*problem(n, d))
    result = measure(library.gradient, repeats(n))
    if isinstance(library, Jaxkern):
        from jaxkern.runtime.memory import peak_memory

        traced = library.compiled.trace(library.raw, *library.arrays)
        result["memory / n²"] = peak_memory(traced) / (8 * n**2)
    return result


def floor(n):
    """`potrf` and `potri`, in place."""
    K = np.asfortranarray(np.full((n, n), 0.5) + np.eye(n))
    results = []
    for _ in range(repeats(n) + 1):
        work = K.copy(order="F")

        def run(work=work):
            scipy.linalg.lapack.dpotrf(work, clean=False, overwrite_a=True)
            scipy.linalg.lapack.dpotri(work, overwrite_c=True)

        results.append(measure(run, 0)["first"])
    return {"seconds": np.median(results[1:])}


def prediction(name):
    queries = np.random.default_rng(1).normal(size=(10_000, 8))
    return measure(LIBRARIES[name](*problem(2000)).predictor(queries), 3)


def triangular_solve():
    L = np.asfortranarray(np.linalg.cholesky(np.full((2000, 2000), 0.5) + np.eye(2000)))
    B = np.random.default_rng(0).normal(size=(10_000, 2000)).T
    return measure(
        lambda: scipy.linalg.blas.dtrsm(1, L, B, lower=True, overwrite_b=True) is None, 3
    )


def co2(name):
    data = dataset("mauna_loa").query("year <= 2003")
    X, y = data[["t"]].to_numpy(), (data.co2 - data.co2.mean()).to_numpy()
    result = measure(LIBRARIES[name](X, y, co2=True).gradient, 20)
    return result | {"likelihood": result["value"][0]}


def concrete(name):
    rows = dataset("concrete").to_numpy()[np.random.default_rng(0).permutation(1030)[103:]]
    library = LIBRARIES[name](rows[:, :8], rows[:, 8], np.ones(8), 1.0, constant=True)
    result = measure(library.fit, 0)
    return {"seconds": result["first"], "likelihood": result["value"]}


def main():
    workloads = ["100", "2000", "4000", "wide", "cube", "predict", "co2", "fit"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=workloads, help=" ".join(workloads))
    parser.add_argument("--libraries", nargs="+", default=list(LIBRARIES))
    options = parser.parse_args()

    def each(function, *args):
        return {name: isolated(function, name, *args) for name in options.libraries}

    for workload in options.workloads:
        if workload.isdigit():
            n = int(workload)
            results = each(gradient, n) | {"LAPACK": isolated(floor, n)}
            report(f"Likelihood and gradient, n = {n}, d = 8", results, rtol=1e-6)
        elif workload == "wide":
            results = {f"n = {n}": isolated(gradient, "jaxkern", n, 64) for n in (2000, 4000)}
            report("Likelihood and gradient, d = 64", results)
        elif workload == "cube":
            results = {f"n = {n}": isolated(gradient, "jaxkern", n) for n in (4000, 10_000)}
            results["LAPACK, n = 10000"] = isolated(floor, 10_000)
            report("Likelihood and gradient; the cube predicts a ratio of 15.6", results)
        elif workload == "predict":
            results = each(prediction) | {"one solve": isolated(triangular_solve) | {"value": None}}
            report("Mean and variance at 10,000 queries, n = 2,000", results, rtol=1e-6)
        elif workload == "co2":
            report("Likelihood and gradient, the four-part Mauna Loa kernel", each(co2), rtol=1e-6)
        elif workload == "fit":
            report("A whole fit on raw concrete, compilation included", each(concrete))
        else:
            parser.error(f"unknown workload {workload!r}")


if __name__ == "__main__":
    main()

"""Matrix-free inference on kin40k: test error, GPyTorch's conjugate gradients, and memory."""

import argparse
import contextlib
import time

import numpy as np

from benchmarks.harness import dataset, isolated, measure, report
from benchmarks.peers import GPyTorch, Jaxkern

LENGTHSCALE, NOISE = np.array([5, 5, 2.5, 3, 3, 2.5, 2.5, 3.5]), 0.01

# The preconditioner's rank, CG's tolerance, the probes, and the steps of Lanczos.
GPYTORCH_SETTINGS = {
    "defaults": (15, 1.0, 10, 20),
    "rank 100": (100, 0.01, 15, 100),
    "rank 500": (500, 0.01, 15, 100),
}


def kin40k():
    rows = dataset("kin40k").drop(columns="fold").to_numpy()
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    rows = (rows - rows[:25_600].mean(axis=0)) / rows[:25_600].std(axis=0)
    return rows[:, :8], rows[:, 8]


def jaxkern_on(X, y, **settings):
    library = Jaxkern(X, y, LENGTHSCALE, NOISE)
    jk = library.jk
    gp = jk.GP(library.gp.kernel, noise_variance=NOISE, inference=jk.Iterative(**settings))
    library.raw = jk.unconstrain(gp)
    return library


def cholesky(n):
    X, y = kin40k()
    return measure(Jaxkern(X[:n], y[:n], LENGTHSCALE, NOISE).gradient, 0)


def ours(n):
    X, y = kin40k()
    return measure(jaxkern_on(X[:n], y[:n]).gradient, 1)


@contextlib.contextmanager
def conjugate_gradients(library, name):
    """GPyTorch with one of the named settings, in place of Cholesky."""
    settings, (rank, tol, probes, steps) = library.gpytorch.settings, GPYTORCH_SETTINGS[name]
    library.torch.manual_seed(0)
    with (
        settings.max_cholesky_size(0),
        settings.max_preconditioner_size(rank),
        settings.cg_tolerance(tol),
        settings.num_trace_samples(probes),
        settings.max_lanczos_quadrature_iterations(steps),
    ):
        yield


def gpytorch(n, name):
    X, y = kin40k()
    library = GPyTorch(X[:n], y[:n], LENGTHSCALE, NOISE)
    with conjugate_gradients(library, name):
        return measure(library.gradient, 0)  # it compiles nothing, so one call is a warm one


def compare(n, names):
    results = {"jaxkern": isolated(ours, n)}
    results |= {f"GPyTorch, {name}": isolated(gpytorch, n, name) for name in names}
    results["jaxkern, Cholesky"] = isolated(cholesky, n)
    exact = results["jaxkern, Cholesky"]["value"]
    for result in results.values():
        miss = result["value"] - exact
        result["value error / row"] = abs(miss[0]) / n
        result["gradient error"] = np.linalg.norm(miss[1:]) / np.linalg.norm(exact[1:])
    report(f"Likelihood and gradient on {n:,} rows of kin40k, Matern52", results)


def accuracy(method):
    """Hyperparameters from 2,000 rows, then the posterior from all 25,600 by the named method."""
    X, y = kin40k()
    jk, began = Jaxkern(X, y, LENGTHSCALE).jk, time.perf_counter()
    fitted = jk.fit(jk.GP(jk.RBF(np.ones(8))), X[:2000], y[:2000], progress=False).model
    gp = jk.GP(fitted.kernel, noise_variance=fitted.noise_variance, inference=getattr(jk, method)())
    fitting = time.perf_counter()
    posterior = jk.condition(gp, X[:25_600], y[:25_600])
    solving = time.perf_counter()
    mean = np.asarray(jk.evaluate(posterior.mean_function, X[-8000:]))
    ended, found = time.perf_counter(), method == "Iterative" and jk.diagnose(posterior)
    std = np.asarray(jk.predict(posterior, X[-8000:], noisy=True).std)
    return {
        "seconds": ended - began,
        "fit": fitting - began,
        "condition": solving - fitting,
        "means": ended - solving,
        "variances": time.perf_counter() - ended,
        "coverage": np.mean(abs(mean - y[-8000:]) < 1.96 * std),
        "steps": found and int(found.steps),
        "residual": found and float(found.residual),
        "test RMSE": np.sqrt(np.mean((mean - y[-8000:]) ** 2)),
    }


def scratch(n):
    library = jaxkern_on(np.zeros((n, 8)), np.zeros(n))
    began = time.perf_counter()
    memory = library.compiled.lower(library.raw, *library.arrays).compile().memory_analysis()
    return {"seconds": time.perf_counter() - began, "scratch MB": memory.temp_size_in_bytes / 1e6}


def main():
    workloads = ["kin40k", "gpytorch", "scratch"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=workloads, help=" ".join(workloads))
    parser.add_argument("--rows", type=int, default=10_000, help="for the gpytorch workload")
    parser.add_argument("--settings", nargs="*", default=["defaults", "rank 100"])
    options = parser.parse_args()
    for workload in options.workloads:
        if workload == "kin40k":
            results = {method: isolated(accuracy, method) for method in ("Iterative", "Exact")}
            report("kin40k: 25,600 training and 8,000 test rows", results)
        elif workload == "gpytorch":
            compare(options.rows, options.settings)
        elif workload == "scratch":
            results = {f"n = {n:,}": isolated(scratch, n) for n in (10_000, 100_000)}
            report("Compiling the likelihood and gradient", results)
        else:
            parser.error(f"unknown workload {workload!r}")


if __name__ == "__main__":
    main()

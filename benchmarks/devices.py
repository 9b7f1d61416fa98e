"""Check and time this machine's device: `python -m benchmarks.devices [check] [time] [million]`.

`check` holds every inference method, in both precisions, to the CPU's answer in float64. `time`
runs the exact, iterative and sparse gradients beside GPyTorch, at sizes that fill a GPU, or at
small ones on a CPU. `million` conditions on 10⁶ rows, and runs only when named. No data file is
needed.
"""

import argparse

import numpy as np

from benchmarks import iterative, sparse
from benchmarks.exact import problem
from benchmarks.harness import isolated, measure, report
from benchmarks.peers import GPyTorch, Jaxkern

TOLERANCES = {"float64": 1e-6, "float32": 2e-2}
# The rows at which GPyTorch fills about 60 of a card's 80 GB, the power of the memory that they
# grow as, and the rows for a CPU.
SIZES = {"exact": (20_000, 0.5, 1000), "iterative": (25_000, 0.5, 1500), "sparse": (10**6, 1, 5000)}


def describe():
    import jax

    device = jax.devices()[0]
    return {"name": device.device_kind, "bytes": (device.memory_stats() or {}).get("bytes_limit")}


def answers(dtype, platform=None):
    """Each method's likelihood, gradient, means and variances, on 600 rows."""
    import jax
    from jax.flatten_util import ravel_pytree

    import jaxkern as jk

    jax.config.update("jax_enable_x64", dtype == "float64")
    if platform is not None:
        jax.config.update("jax_platforms", platform)
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 20, 600)
    y, kernel = np.sin(X) + 0.3 * rng.normal(size=600), jk.Matern32(0.7, 2.0)
    # Random probes differ between precisions, so the preconditioner leaves them little to find.
    methods = jk.Exact(), jk.Iterative(rank=600), jk.Sparse(np.arange(0, 20, 0.3)), jk.StateSpace()
    cases = {type(m).__name__: (jk.GP(kernel, noise_variance=0.2, inference=m), y) for m in methods}
    cases["Laplace"] = jk.LatentGP(kernel, jk.Bernoulli()), y > 0
    found = {}
    for name, (gp, targets) in cases.items():
        value, gradient = jax.value_and_grad(jk.log_marginal_likelihood)(gp, X, targets)
        prediction = jk.predict(jk.condition(gp, X, targets), np.linspace(-1, 21, 30))
        parts = value, gradient.kernel, prediction.mean, prediction.variance
        found[name] = [np.asarray(ravel_pytree(part)[0], float) for part in parts]
    return {"value": found}


def check():
    expected, failures = isolated(answers, "float64", "cpu")["value"], []
    print("The largest error in the likelihood, gradient, means or variances, as a share of each")
    for dtype, tolerance in TOLERANCES.items():
        for name, found in isolated(answers, dtype)["value"].items():
            pairs = zip(found, expected[name], strict=True)
            error = np.max([np.max(np.abs(a - b)) / np.max(np.abs(b)) for a, b in pairs])
            print(f"{name:12}{dtype:9}{error:.1e}", flush=True)
            if not error <= tolerance:
                failures.append(f"{name} in {dtype}")
    if failures:
        raise SystemExit(f"These differ from the CPU's answer: {', '.join(failures)}.")


def ours(method, n):
    if method == "sparse":
        return sparse.gradient("jaxkern", n)
    library = Jaxkern(*problem(n))
    if method == "iterative":
        jk = library.jk
        gp = jk.GP(library.gp.kernel, noise_variance=library.noise, inference=jk.Iterative())
        library.raw = jk.unconstrain(gp)
    return measure(library.gradient, 1)


def gpytorch(method, n, device):
    import torch

    torch.set_default_device(device)
    if method == "sparse":
        return sparse.gradient("GPyTorch", n)
    library = GPyTorch(*problem(n))
    if method == "exact":
        return measure(library.gradient, 1)
    with iterative.conjugate_gradients(library, "rank 100"):
        return measure(library.gradient, 1)


def times(memory):
    for method, (on_card, power, on_cpu) in SIZES.items():
        # JAX takes three quarters of a card.
        n = on_cpu if memory is None else int(round(on_card * min(1, memory / 60e9) ** power, -3))
        results = {
            "jaxkern": isolated(ours, method, n),
            "GPyTorch": isolated(gpytorch, method, n, "cpu" if memory is None else "cuda"),
        }
        # Both estimate the iterative likelihood from random probes.
        report(f"{method}, n = {n:,}", results, rtol=5e-2 if method == "iterative" else 1e-5)


def million():
    X, y, lengthscale, noise = problem(10**6)
    jk = Jaxkern(X, y, lengthscale, noise).jk
    gp = jk.GP(jk.Matern52(lengthscale), noise_variance=noise, inference=jk.Iterative())
    found = measure(lambda: jk.diagnose(jk.condition(gp, X, y)), 0)
    return {"seconds": found["first"], "steps": int(found["value"].steps)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["check", "time"])
    workloads, device = parser.parse_args().workloads, isolated(describe)
    print(f"On {device['name']}")
    if "check" in workloads:
        check()
    if "time" in workloads:
        times(device["bytes"])
    if "million" in workloads:
        report("An exact posterior on 1,000,000 rows", {"jaxkern": isolated(million)})


if __name__ == "__main__":
    main()

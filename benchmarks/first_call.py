"""The first answer: `python -m benchmarks.first_call [fit] [growth] [search] [--released PATH]`.

Each side runs in a fresh process with no persistent cache, and its imports are timed apart. PATH
is a checkout of another version of jaxkern, to measure beside this one.
"""

import argparse
import importlib
import os
import statistics
import sys
import time

import numpy as np

from benchmarks import bayesopt, constrained
from benchmarks.harness import isolated, measure, report

QUERIES = np.linspace(0, 10, 50)


def data(n):
    X = np.linspace(0, 10, n)
    return X, np.sin(X) + 0.1 * np.random.default_rng(0).normal(size=n)


def with_jaxkern(X, y):
    import jaxkern as jk

    model = jk.fit(jk.GP(jk.RBF(), jk.ConstantMean(), 0.1), X, y, progress=False).model
    prediction = jk.predict(jk.condition(model, X, y), QUERIES)
    return np.stack([prediction.mean, prediction.variance])


def with_bare_jax(X, y):
    """One jitted value and gradient, SciPy's L-BFGS-B from one start, and one jitted prediction."""
    import jax
    import jax.numpy as jnp
    from jax.scipy.linalg import cho_solve, solve_triangular
    from scipy.optimize import minimize

    def kernel(p, a, b):
        return jnp.exp(p[1] - 0.5 * ((a[:, None] - b) / jnp.exp(p[0])) ** 2)

    def factor(p, X):
        return jnp.linalg.cholesky(kernel(p, X, X) + jnp.exp(p[2]) * jnp.eye(len(X)))

    @jax.jit
    @jax.value_and_grad
    def loss(p, X, y):
        L = factor(p, X)
        return jnp.sum(solve_triangular(L, y - p[3], lower=True) ** 2 / 2 + jnp.log(jnp.diag(L)))

    @jax.jit
    def predict(p, X, y, Q):
        L, cross = factor(p, X), kernel(p, X, Q)
        variance = jnp.exp(p[1]) - jnp.sum(solve_triangular(L, cross, lower=True) ** 2, axis=0)
        return jnp.stack([p[3] + cross.T @ cho_solve((L, True), y - p[3]), variance])

    start = np.array([0, 0, np.log(0.1), 0])
    found = minimize(lambda p: jax.device_get(loss(p, X, y)), start, jac=True, method="L-BFGS-B")
    return np.asarray(predict(found.x, X, y, QUERIES))


def with_gpytorch(X, y):
    """The 50 steps of Adam in GPyTorch's introduction."""
    import gpytorch
    import torch

    class Model(gpytorch.models.ExactGP):
        def __init__(self, *args):
            super().__init__(*args)
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, X):
            return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))

    X, y = torch.tensor(X), torch.tensor(y)
    model = Model(X, y, gpytorch.likelihoods.GaussianLikelihood()).double()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    adam = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(50):
        adam.zero_grad()
        (-likelihood(model(X), y)).backward()
        adam.step()
    with torch.no_grad():
        prediction = model.eval()(torch.tensor(QUERIES))
        return np.stack([prediction.mean, prediction.variance])


def import_all(modules, checkout):
    """The seconds that importing takes."""
    if checkout is not None:
        sys.path.insert(0, checkout)
    began = time.perf_counter()
    for module in modules:
        importlib.import_module(module)
    if "jax" in sys.modules:
        sys.modules["jax"].config.update("jax_enable_x64", True)
    return time.perf_counter() - began


def fit(workflow, modules, checkout=None):
    imports = import_all(modules, checkout)
    first = measure(lambda: workflow(*data(100)), 0)
    result = {"seconds": first["first"], "imports": imports, "value": first["value"]}
    if workflow is with_gpytorch:
        result["value"] = None  # its 50 steps stop short of the optimum
    if workflow is with_jaxkern and checkout is None:
        later = [measure(lambda n=n: workflow(*data(n)), 0)["first"] for n in range(81, 100)]
        result["81…99 rows, over the first"] = np.mean(later) / first["first"]
    return result


def growth(checkout=None):
    imports, found = import_all(["jaxkern"], checkout), constrained.growth_ours(repeats=0)
    return {"seconds": found["first"], "imports": imports, "value": found["value"]}


def search(library, modules, checkout=None):
    imports, found = import_all(modules, checkout), bayesopt.run(library, "branin", 1)
    return {"seconds": found["first search"], "imports": imports}


def compare(title, sides, rounds, rtol=None):
    """The sides take turns, since the machine's speed drifts. Each shows its median run."""
    runs = [{name: isolated(*call) for name, call in sides.items()} for _ in range(rounds)]
    results = {}
    for name in sides:
        median = statistics.median_low(run[name]["seconds"] for run in runs)
        results[name] = next(run[name] for run in runs if run[name]["seconds"] == median)
    report(f"{title}, the median of {rounds}", results, rtol)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["fit", "growth", "search"])
    parser.add_argument("--released")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

    def ours(*call):
        other = {"jaxkern at PATH": (*call, options.released)} if options.released else {}
        return {"jaxkern": call} | other

    if "fit" in options.workloads:
        sides = ours(fit, with_jaxkern, ["jaxkern"]) | {
            "bare JAX": (fit, with_bare_jax, ["jax.scipy.linalg", "scipy.optimize"]),
            "GPyTorch": (fit, with_gpytorch, ["gpytorch"]),
        }
        compare("fit, condition and predict on 100 rows", sides, options.rounds, rtol=1e-3)
    if "growth" in options.workloads:
        compare("The growth model's first min_norm", ours(growth), options.rounds, rtol=1e-6)
    if "search" in options.workloads:
        sides = ours(search, "jaxkern", ["jaxkern"]) | {"BoTorch": (search, "botorch", ["botorch"])}
        compare("The first Bayesian search, Branin", sides, options.rounds)


if __name__ == "__main__":
    main()

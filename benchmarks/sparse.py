"""The collapsed bound and its gradient, inducing points included, beside GPJax and GPyTorch."""

import argparse
import time

import numpy as np

from benchmarks.harness import isolated, measure, report
from benchmarks.peers import GPJax, GPyTorch, Jaxkern

POINTS = 512


class SparseJaxkern(Jaxkern):
    def build(self):
        super().build()
        jk, inference = self.jk, self.jk.Sparse(self.X[:POINTS] + 0.01)
        gp = jk.GP(self.gp.kernel, noise_variance=self.noise, inference=inference)
        self.raw = jk.unconstrain(gp)

    def ordered(self, g):
        return *super().ordered(g), g.inference.inducing_points.ravel()


class SparseGPJax(GPJax):
    def build(self):
        super().build()
        self.raw = self.raw, self.X[:POINTS] + 0.01

    def likelihood(self, raw, X, y):
        gpx = self.gpjax
        family = gpx.variational_families.CollapsedVariationalGaussian(
            self.posterior(raw[0]), raw[1]
        )
        return gpx.objectives.collapsed_elbo(family, gpx.Dataset(X, y[:, None]))

    def ordered(self, g):
        return g[0], g[1].ravel()


class SparseGPyTorch(GPyTorch):
    def build(self):
        super().build()
        model = self.model
        model.kernel = self.gpytorch.kernels.InducingPointKernel(
            model.kernel, self.X[:POINTS] + 0.01, model.likelihood
        )
        # Back to its default, under which it uses the low-rank structure.
        self.gpytorch.settings.max_cholesky_size(800).__enter__()

    def gradient(self):
        model, scaled = self.model, self.model.kernel.base_kernel
        model.zero_grad()
        value = self.mll(model(self.X), self.y) * len(self.y)
        value.backward()
        parts, owners = [value], (scaled.base_kernel, scaled, model.likelihood)
        for owner, name in zip(owners, ("lengthscale", "outputscale", "noise"), strict=True):
            raw = getattr(owner, f"raw_{name}")  # its value is a softplus of this
            parts.append(raw.grad * getattr(owner, name) / raw.sigmoid())
        parts.append(model.kernel.inducing_points.grad)
        return np.hstack([part.numpy(force=True).ravel() for part in parts])


LIBRARIES = {"jaxkern": SparseJaxkern, "GPyTorch": SparseGPyTorch, "GPJax": SparseGPJax}


def build(name, n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 8))
    y = np.sin(X).sum(axis=1) + 0.3 * rng.normal(size=n)
    return LIBRARIES[name](X, y, np.linspace(2, 4, 8), 0.1)


def gradient(name, n):
    return measure(build(name, n).gradient, 1)


def growth(n):
    library = build("jaxkern", n)
    compiled = library.compiled.lower(library.raw, *library.arrays).compile()
    began = time.perf_counter()
    compiled(library.raw, *library.arrays)[0].block_until_ready()
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return {"seconds": time.perf_counter() - began, "scratch MB": scratch / 1e6}


def main():
    workloads = ["peers", "million"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=workloads, help=" ".join(workloads))
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    n = options.rows
    for workload in options.workloads:
        if workload == "peers":
            results = {name: isolated(gradient, name, n) for name in LIBRARIES}
            report(f"Bound and gradient, n = {n:,}, m = {POINTS}, d = 8", results, rtol=1e-6)
        elif workload == "million":
            results = {f"n = {rows:,}": isolated(growth, rows) for rows in (n, 10 * n)}
            report(f"Bound and gradient, m = {POINTS}: ten times the rows", results)
        else:
            parser.error(f"unknown workload {workload!r}")


if __name__ == "__main__":
    main()

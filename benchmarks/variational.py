"""Training in batches, beside GPyTorch's ApproximateGP and GPJax, from the same inducing points.

Each peer trains for ten epochs. The best one's held-out log density is the mark, and jaxkern's
time is that of the shortest run that reaches it: `fit` and `condition`, with compilation.
"""

import argparse
import time

import numpy as np
from scipy import special, stats

from benchmarks.harness import dataset, isolated, report
from benchmarks.iterative import kin40k

BATCH, EPOCHS, HELD_OUT = 1024, 10, 8000
RATES = 0.01, 0.05  # of Adam, for the peers


def data(work, n=100_000):
    """The training rows, the held-out ones, and the inducing points."""
    if work == "kin40k":
        (X, y), m = kin40k(), 512
    else:
        rng, m = np.random.default_rng(0), 256
        X = rng.normal(size=(HELD_OUT + n, 8))
        f = np.sin(1.5 * X[:, :4]).sum(axis=1) + X[:, 4] * X[:, 5] + np.tanh(X[:, 6])
        y = (rng.random(len(X)) < special.expit(2 * f)).astype(float)
    return X[HELD_OUT:], y[HELD_OUT:], X[:HELD_OUT], y[:HELD_OUT], X[HELD_OUT : HELD_OUT + m]


def score(y, mean, variance, noise=None):
    """The mean log density of y, given the moments of f."""
    if noise is not None:
        return stats.norm.logpdf(y, mean, np.sqrt(variance + noise)).mean()
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    f = mean[:, None] + np.sqrt(variance)[:, None] * z
    return np.log(special.expit((2 * y[:, None] - 1) * f) @ weights / weights.sum()).mean()


def ours(work, steps, n=100_000):
    import jax
    import optax

    import jaxkern as jk

    jax.config.update("jax_enable_x64", True)
    (X, y, X_new, y_new, Z), began = data(work, n), time.perf_counter()
    kernel = jk.RBF(np.full(8, 2.0))
    if work == "kin40k":
        gp = jk.GP(kernel, noise_variance=0.1, inference=jk.Sparse(Z))
    else:
        gp = jk.LatentGP(kernel, jk.Bernoulli(), inference=jk.Variational(Z), tol=0.1)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, steps))  # that of the manual
    gp = jk.fit(gp, X, y, optimizer=optimizer, steps=steps, batch_size=BATCH, key=jax.random.key(0))
    found = {"steps": steps, "fit": time.perf_counter() - began}
    if n > 100_000 or steps == n // BATCH:
        return found | {"seconds": found["fit"], "data MB": (X.nbytes + y.nbytes) / 1e6}
    posterior = jax.block_until_ready(jk.condition(gp.model, X, y))
    found["seconds"], f = time.perf_counter() - began, jk.predict(posterior, X_new)
    noise = getattr(gp.model, "noise_variance", None)
    return found | {"log density": score(y_new, np.array(f.mean), np.array(f.variance), noise)}


def gpytorch_model(Z, labels, natural):
    import gpytorch
    import torch

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    families = gpytorch.variational

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self):
            kind = "Natural" if natural else "Cholesky"
            q = getattr(families, f"{kind}VariationalDistribution")(len(Z))
            super().__init__(families.VariationalStrategy(self, torch.tensor(Z), q))
            self.kernel = gpytorch.kernels.ScaleKernel(
                gpytorch.kernels.RBFKernel(ard_num_dims=Z.shape[1])
            )
            self.kernel.base_kernel.lengthscale, self.kernel.outputscale = 2.0, 1.0

        def forward(self, X):
            return gpytorch.distributions.MultivariateNormal(0 * X[..., 0], self.kernel(X))

    class Logistic(gpytorch.likelihoods._OneDimensionalLikelihood):
        def forward(self, f):
            return torch.distributions.Bernoulli(logits=f)

    likelihood = Logistic() if labels else gpytorch.likelihoods.GaussianLikelihood()
    if not labels:
        likelihood.noise = 0.1
    return Model(), likelihood


def by_gpytorch(work, rate, natural):
    import gpytorch
    import torch

    (X, y, X_new, y_new, Z), began = data(work), time.perf_counter()
    model, likelihood = gpytorch_model(Z, work == "labels", natural)
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(X))
    trained = model.hyperparameters() if natural else model.parameters()
    optimizers = [torch.optim.Adam([*trained, *likelihood.parameters()], rate)]
    if natural:
        optimizers.append(gpytorch.optim.NGD(model.variational_parameters(), len(X), lr=0.1))
    X, y = torch.tensor(X), torch.tensor(y)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(X)).split(BATCH):
            bound.zero_grad()
            (-bound(model(X[rows]), y[rows])).backward()
            for optimizer in optimizers:
                optimizer.step()
    seconds = time.perf_counter() - began
    with torch.no_grad():
        f, noise = model.eval()(torch.tensor(X_new)), getattr(likelihood, "noise", None)
        found = score(y_new, f.mean.numpy(), f.variance.numpy(), noise and noise.item())
    return {"seconds": seconds, "log density": found}


def by_gpjax(work, rate):
    import gpjax as gpx
    import jax
    import numpyro.distributions
    import optax
    import paramax

    jax.config.update("jax_enable_x64", True)

    class Logistic(gpx.likelihoods.Bernoulli):
        def link_function(self, f):
            return numpyro.distributions.Bernoulli(logits=f)

    (X, y, X_new, y_new, Z), began = data(work), time.perf_counter()
    kernel = gpx.kernels.RBF(lengthscale=jax.numpy.full(8, 2.0))
    prior = gpx.gps.Prior(kernel=kernel, mean_function=gpx.mean_functions.Zero())
    likelihood = Logistic() if work == "labels" else gpx.likelihoods.Gaussian(obs_stddev=0.1**0.5)
    q, _ = gpx.fit(
        model=gpx.variational_families.WhitenedVariationalGaussian(prior * likelihood, Z),
        objective=lambda q, batch: -gpx.objectives.elbo(q, batch),
        train_data=gpx.Dataset(*jax.device_put((X, y[:, None]))),
        optim=optax.adam(rate),
        num_iters=EPOCHS * -(-len(X) // BATCH),
        batch_size=BATCH,
        verbose=False,
    )
    q, seconds = paramax.unwrap(jax.block_until_ready(q)), time.perf_counter() - began
    parts = [q(rows) for rows in np.split(X_new, 16)]
    noise = None if work == "labels" else float(q.model.likelihood.obs_stddev) ** 2
    moments = (np.hstack([getattr(f, name) for f in parts]) for name in ("mean", "variance"))
    return {"seconds": seconds, "log density": score(y_new, *moments, noise)}


def race(work):
    peers = {}
    for rate in RATES:
        peers[f"GPyTorch, Adam {rate}"] = isolated(by_gpytorch, work, rate, False)
        peers[f"GPyTorch, natural, {rate}"] = isolated(by_gpytorch, work, rate, True)
        peers[f"GPJax, Adam {rate}"] = isolated(by_gpjax, work, rate)
    mark = max(peer["log density"] for peer in peers.values())
    for steps in (60, 80, 100, 130, 160, 200, 300):
        if (found := isolated(ours, work, steps))["log density"] >= mark:
            break
    report(f"{work}: time to a held-out log density of {mark:.4f}", {"jaxkern": found} | peers)


def banana(library):
    """The bound at its optimum, and f at two points, with the hyperparameters held."""
    table, Q = dataset("banana").to_numpy(), np.array([[0.0, 0.0], [1.0, -1.0]])
    X, y, Z, began = table[:, :2], table[:, 2], table[::20, :2], time.perf_counter()
    if library == "jaxkern":
        import jax

        import jaxkern as jk

        jax.config.update("jax_enable_x64", True)
        gp = jk.LatentGP(jk.RBF(0.8, 6.0), jk.Bernoulli(), inference=jk.Variational(Z))
        f, value = jk.predict(jk.condition(gp, X, y), Q), jk.log_marginal_likelihood(gp, X, y)
    else:
        import gpytorch
        import torch

        gpytorch.settings.variational_cholesky_jitter(double_value=1e-10).__enter__()
        model, likelihood = gpytorch_model(Z, True, True)
        model.kernel.base_kernel.lengthscale, model.kernel.outputscale = 0.8, 6.0
        bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(X))
        optimizer = gpytorch.optim.NGD(model.variational_parameters(), len(X), lr=0.3)
        for _ in range(300):
            bound.zero_grad()
            (loss := -bound(model(torch.tensor(X)), torch.tensor(y))).backward()
            optimizer.step()
        torch.set_grad_enabled(False)
        f, value = model.eval()(torch.tensor(Q)), -len(X) * loss.item()
    value = np.hstack([value, np.asarray(f.mean), np.asarray(f.variance)])
    return {"seconds": time.perf_counter() - began, "value": value, "found": value.round(5)}


def digits():
    """Ten classes from 600 of scikit-learn's digits, by the default fit."""
    import jax
    from sklearn import datasets, metrics, model_selection

    import jaxkern as jk
    from jaxkern.sklearn import GPClassifier

    jax.config.update("jax_enable_x64", True)
    X, X_new, y, y_new = model_selection.train_test_split(
        *datasets.load_digits(return_X_y=True), train_size=600, random_state=0
    )
    began = time.perf_counter()
    chances = GPClassifier(inference=jk.Variational()).fit(X, y).predict_proba(X_new)
    return {"seconds": time.perf_counter() - began, "log loss": metrics.log_loss(y_new, chances)}


def main():
    workloads = ["banana", "digits", "labels", "kin40k", "million"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=workloads, help=" ".join(workloads))
    for work in parser.parse_args().workloads:
        if work == "banana":
            results = {name: isolated(banana, name) for name in ("jaxkern", "GPyTorch")}
            report("banana: the bound, and the means and variances at two points", results, 1e-5)
        elif work == "digits":
            report("GPClassifier with Softmax", {"jaxkern": isolated(digits)})
        elif work == "million":
            sizes = 100_000, 1_000_000
            results = {f"n = {n:,}": isolated(ours, "labels", n // BATCH, n) for n in sizes}
            report("One epoch of labels", results)
        else:
            race(work)


if __name__ == "__main__":
    main()

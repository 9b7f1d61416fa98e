"""Vecchia on the satellite temperatures of Heaton et al. (2019), beside GPBoost.

Every model has 30 neighbours and a linear trend in longitude and latitude, in degrees.
"""

import argparse
import functools
import operator
import time

import numpy as np
from scipy.stats import norm

from benchmarks.harness import dataset, isolated, measure, report

NOISE, VARIANCE, LENGTHSCALE = 0.01, 6.0, 0.1
CANDIDATES = {
    "two scales": (["Matern32", "Matern12"], 1.0),
    "two scales, anisotropic": (["Matern32", "Matern12"], np.ones(2)),
    "three scales, anisotropic": (["Matern32", "Matern12", "Matern32"], np.ones(2)),
}


def modis():
    table = dataset("heaton_modis")
    X, y, test = table[["lon", "lat"]].to_numpy(), table.temp.to_numpy(), table.test == 1
    return X[~test] - X.mean(axis=0), y[~test], X[test] - X.mean(axis=0), y[test]


def scores(y, mean, variance):
    std = np.sqrt(variance)
    z = (y - mean) / std
    return {
        "MAE": np.mean(abs(y - mean)),
        "RMSE": np.sqrt(np.mean((y - mean) ** 2)),
        "CRPS": np.mean(std * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)),
        "coverage": np.mean(abs(z) < norm.ppf(0.975)),
    }


def _jaxkern():
    import jax

    import jaxkern as jk

    jax.config.update("jax_enable_x64", True)
    return jax, jk


def _gpboost(X):
    import gpboost

    return gpboost.GPModel(
        gp_coords=X, cov_function="exponential", gp_approx="vecchia", num_neighbors=30
    )


def our_likelihood():
    jk, (X, y, *_) = _jaxkern()[1], modis()
    gp = jk.GP(jk.Matern12(LENGTHSCALE, VARIANCE), noise_variance=NOISE, inference=jk.Vecchia(30))
    return measure(lambda: float(jk.log_marginal_likelihood(gp, X, y - y.mean())), 3)


def their_likelihood():
    X, y, *_ = modis()
    model, parameters = _gpboost(X), np.array([NOISE, VARIANCE, LENGTHSCALE])
    return measure(lambda: -model.neg_log_likelihood(parameters, y - y.mean()), 3)


def our_job(names, lengthscale):
    (jax, jk), (X, y, X_new, y_new), began = _jaxkern(), modis(), time.perf_counter()
    kernel = functools.reduce(operator.add, (getattr(jk, name)(lengthscale) for name in names))
    trend = jk.Trend(lambda x: jax.numpy.append(1, x))
    result = jk.fit(jk.GP(kernel, trend, inference=jk.Vecchia(30)), X, y)
    found = {"fit": time.perf_counter() - began, "likelihood": -float(result.losses[-1])}
    prediction = jk.predict(jk.condition(result.model, X, y), X_new, noisy=True)
    found |= scores(y_new, np.asarray(prediction.mean), np.asarray(prediction.variance))
    print(result)
    return found | {"seconds": time.perf_counter() - began}


def their_job():
    (X, y, X_new, y_new), began = modis(), time.perf_counter()
    model, design = _gpboost(X), lambda X: np.c_[np.ones(len(X)), X]
    model.fit(y, design(X))
    found = {"fit": time.perf_counter() - began}
    prediction = model.predict(gp_coords_pred=X_new, X_pred=design(X_new), predict_var=True)
    found |= scores(y_new, prediction["mu"], prediction["var"])
    return found | {"seconds": time.perf_counter() - began}


def growth(n):
    (jax, jk), rng = _jaxkern(), np.random.default_rng(0)
    X, y = rng.uniform(0, 1, (n, 2)), rng.normal(size=n)
    gp = jk.GP(jk.Matern12(0.1), noise_variance=0.5, inference=jk.Vecchia(30))
    step = jax.jit(jax.value_and_grad(jk.log_marginal_likelihood))
    return measure(lambda: jax.block_until_ready(step(gp, X, y)) and None, max(3, 1_000_000 // n))


def main():
    workloads = ["likelihood", "contest", "job", "million"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=workloads, help=" ".join(workloads))
    parser.add_argument("--minutes", type=float, default=30, help="after which GPBoost is stopped")
    options = parser.parse_args()
    for work in options.workloads:
        if work == "likelihood":  # their orders differ, and so do their approximations
            results = {"jaxkern": isolated(our_likelihood), "GPBoost": isolated(their_likelihood)}
            report("The likelihood of Matern12", results, rtol=0.01)
        elif work == "contest":
            results = {name: isolated(our_job, *model) for name, model in CANDIDATES.items()}
            report("The entry is the model with the highest training likelihood", results)
        elif work == "job":
            results = {"jaxkern": isolated(our_job, ["Matern12"], 1.0)}
            results["GPBoost"] = isolated(their_job, limit=60 * options.minutes)
            report("Matern12: fit, means and variances", results)
        else:
            results = {f"n = {n:,}": isolated(growth, n) for n in (100_000, 1_000_000)}
            report("Likelihood and gradient", results)


if __name__ == "__main__":
    main()

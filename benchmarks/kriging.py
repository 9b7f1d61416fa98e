"""Vecchia beside GPBoost, each with 30 neighbours: on a map, in space and time, and on labels.

The map is the satellite temperatures of Heaton et al. (2019), with a linear trend in longitude and
latitude, in degrees.
"""

import argparse
import time

import numpy as np
from scipy.special import expit
from scipy.stats import norm

from benchmarks.harness import dataset, isolated, measure, report

NOISE, VARIANCE, LENGTHSCALE = 0.01, 6.0, 0.1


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


def _gpboost(X, cov_function="exponential", **options):
    import gpboost

    return gpboost.GPModel(
        gp_coords=X, cov_function=cov_function, gp_approx="vecchia", num_neighbors=30, **options
    )


def our_likelihood():
    jk, (X, y, *_) = _jaxkern()[1], modis()
    gp = jk.GP(jk.Matern12(LENGTHSCALE, VARIANCE), noise_variance=NOISE, inference=jk.Vecchia(30))
    return measure(lambda: float(jk.log_marginal_likelihood(gp, X, y - y.mean())), 3)


def their_likelihood():
    X, y, *_ = modis()
    model, parameters = _gpboost(X), np.array([NOISE, VARIANCE, LENGTHSCALE])
    return measure(lambda: -model.neg_log_likelihood(parameters, y - y.mean()), 3)


def our_job():
    (jax, jk), (X, y, X_new, y_new), began = _jaxkern(), modis(), time.perf_counter()
    kernel = jk.Matern32(1.0) + jk.Matern12(1.0)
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


def pm10():
    """Inputs in kilometres and days, log(1 + PM10), and the part that each row belongs to."""
    table = dataset("pm10")
    days = table.date.to_numpy().astype("datetime64[D]").astype(float)
    X = np.c_[table.x, table.y, days - days.min()]
    return X, np.log1p(table.PM10.to_numpy()), table.part.to_numpy()


def errors_by_part(y, mean, part):
    return {name: np.sqrt(np.mean((y - mean)[part == name] ** 2)) for name in ("gap", "station")}


def our_pm10():
    jk, (X, y, part), began = _jaxkern()[1], pm10(), time.perf_counter()
    train, place, day = part == "train", [0, 1], [2]
    weather = jk.Columns(jk.Matern12(1.0), place) * jk.Columns(jk.Matern12(1.0), day)
    gp = jk.GP(weather + jk.Columns(jk.Matern12(1.0), place), jk.Trend(), inference=jk.Vecchia(30))
    result = jk.fit(gp, X[train], y[train])
    found = {"fit": time.perf_counter() - began, "likelihood": -float(result.losses[-1])}
    mean = jk.predict(jk.condition(result.model, X[train], y[train]), X[~train]).mean
    found |= errors_by_part(y[~train], np.asarray(mean), part[~train])
    print(result)
    return found | {"seconds": time.perf_counter() - began}


def their_pm10():
    (X, y, part), began = pm10(), time.perf_counter()
    train, X = part == "train", X[:, [2, 0, 1]]
    model = _gpboost(X[train], cov_function="matern_space_time", cov_fct_shape=0.5)
    model.fit(y[train], np.ones((train.sum(), 1)))
    found, new = {"fit": time.perf_counter() - began}, X[~train]
    prediction = model.predict(gp_coords_pred=new, X_pred=np.ones((len(new), 1)), predict_var=True)
    found |= errors_by_part(y[~train], prediction["mu"], part[~train])
    return found | {"seconds": time.perf_counter() - began}


def field(rng, X, count=4000):
    """A draw of Matern32(0.05) at the rows, from random waves."""
    waves = rng.normal(size=(2, count)) * np.sqrt(3 / rng.chisquare(3, count)) / 0.05
    phases = rng.uniform(0, 2 * np.pi, count)
    f = [np.cos(x @ waves + phases).sum(axis=1) for x in np.array_split(X, len(X) // 500)]
    return np.hstack(f) * np.sqrt(2 / count)


def labels(n):
    """Labels of that field through a logit, and its values at 5,000 new sites."""
    rng = np.random.default_rng(0)
    f = field(rng, X := rng.uniform(size=(n + 5000, 2)))
    return X[:n], (rng.uniform(size=n) < expit(f[:n])).astype(float), X[n:], f[n:]


def our_labels(n):
    jk, (X, y, X_new, f), began = _jaxkern()[1], labels(n), time.perf_counter()
    result = jk.fit(jk.LatentGP(jk.Matern32(1.0), jk.Bernoulli(), inference=jk.Vecchia(30)), X, y)
    found = {"fit": time.perf_counter() - began}
    prediction = jk.predict(jk.condition(result.model, X, y), X_new)
    found |= scores(f, np.asarray(prediction.mean), np.asarray(prediction.variance))
    print(result)
    return found | {"seconds": time.perf_counter() - began}


def their_labels(n):
    (X, y, X_new, f), began = labels(n), time.perf_counter()
    model = _gpboost(X, cov_function="matern", cov_fct_shape=1.5, likelihood="bernoulli_logit")
    model.fit(y)
    found = {"fit": time.perf_counter() - began}
    prediction = model.predict(gp_coords_pred=X_new, predict_var=True, predict_response=False)
    found |= scores(f, prediction["mu"], prediction["var"])
    return found | {"seconds": time.perf_counter() - began}


def growth(n):
    (jax, jk), rng = _jaxkern(), np.random.default_rng(0)
    X, y = rng.uniform(0, 1, (n, 2)), rng.normal(size=n)
    gp = jk.GP(jk.Matern12(0.1), noise_variance=0.5, inference=jk.Vecchia(30))
    step = jax.jit(jax.value_and_grad(jk.log_marginal_likelihood))
    return measure(lambda: jax.block_until_ready(step(gp, X, y)) and None, max(3, 1_000_000 // n))


def main():
    workloads = ["likelihood", "job", "pm10", "labels", "million"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=workloads, help=" ".join(workloads))
    parser.add_argument("--minutes", type=float, default=30, help="after which GPBoost is stopped")
    options = parser.parse_args()
    for work in options.workloads:
        if work == "likelihood":  # their orders differ, and so do their approximations
            results = {"jaxkern": isolated(our_likelihood), "GPBoost": isolated(their_likelihood)}
            report("The likelihood of Matern12", results, rtol=0.01)
        elif work == "job":
            results = {"jaxkern": isolated(our_job)}
            results["GPBoost"] = isolated(their_job, limit=60 * options.minutes)
            report("The satellite contest: fit, means and variances", results)
        elif work == "pm10":
            results = {"jaxkern": isolated(our_pm10)}
            results["GPBoost"] = isolated(their_pm10, limit=60 * options.minutes)
            report("pm10: fit, and RMSE in the gaps and at new stations", results)
        elif work == "labels":
            results = {"jaxkern": isolated(our_labels, 20_000)}
            results["GPBoost"] = isolated(their_labels, 20_000, limit=60 * options.minutes)
            results["jaxkern, 100,000"] = isolated(our_labels, 100_000)
            report("20,000 labels: fit, and f at 5,000 new sites", results)
        else:
            results = {f"n = {n:,}": isolated(growth, n) for n in (100_000, 1_000_000)}
            report("Likelihood and gradient", results)


if __name__ == "__main__":
    main()

"""Labels and counts by sites: `python -m benchmarks.sites [first] [series] [births]`.

`--released PATH` adds the default of another checkout of jaxkern to the first call.
`--bayesnewton PYTHON` adds that peer, which needs an environment of its own: Python 3.11 with
jax 0.4.13, objax 1.7, tensorflow-probability 0.21, numba, pandas and psutil.
"""

import argparse
import json
import os
import subprocess
import time

import numpy as np
import pandas as pd

from benchmarks.first_call import compare, import_all
from benchmarks.harness import dataset, isolated, measure, report


def first_labels(method, checkout=None):
    import_all(["jaxkern"], checkout)
    import jaxkern as jk

    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, (200, 2))
    y = rng.random(200) < 1 / (1 + np.exp(-3 * np.sin(X.sum(axis=1))))

    def job():
        gp = jk.LatentGP(jk.RBF(1.0), jk.Bernoulli(), inference=getattr(jk, method)())
        posterior = jk.condition(jk.fit(gp, X, y, progress=False).model, X, y)
        return np.asarray(jk.predict(posterior, X[:50] + 0.1, noisy=True).mean)

    return {"seconds": measure(job, 0)["first"]}


def series(n):
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, n / 10, n))
    return t, rng.poisson(np.exp(1 + np.sin(t / 3))).astype(float)


def counts(n):
    """The bound and its gradient, from the sites of a lengthscale a tenth away, as in `fit`."""
    import_all(["jaxkern"], None)
    import jax

    import jaxkern as jk
    from jaxkern.gp.model import Data

    def bound(p, data, sites):
        gp = jk.LatentGP(
            jk.Matern32(*p[:2]), jk.Poisson(), jk.ConstantMean(p[2]), inference=jk.StateSpace()
        )
        evidence = gp._evidence(data, sites)
        return evidence.value, evidence._hint()

    step, data = jax.jit(jax.value_and_grad(bound, has_aux=True)), Data(*jax.device_put(series(n)))
    data = data._replace(X=data.X[:, None])
    sites, lengthscales = np.full((2, n, 1), np.nan), iter(5 * 1.1 ** np.arange(9))

    def run():
        nonlocal sites
        (value, sites), _ = jax.block_until_ready(
            step(np.array([next(lengthscales), 1, 1]), data, sites)
        )
        return float(value)

    return measure(run)


def bayesnewton(n, passes):
    """The same, by at most so many updates of the sites, which stop when f moves by 1e-7."""
    import bayesnewton as peer
    import objax

    (t, y), lengthscales = series(n), iter(5 * 1.1 ** np.arange(9))
    likelihood = peer.likelihoods.Poisson(binsize=np.e)
    model = peer.models.MarkovVariationalGP(peer.kernels.Matern32(), likelihood, t, y)
    update = objax.Jit(lambda: model.inference(lr=1.0), model.vars())
    gradient = objax.Jit(objax.GradValues(model.energy, model.vars()), model.vars())

    def run(passes=passes):
        model.kernel.transformed_lengthscale.assign(peer.utils.softplus_inv(next(lengthscales)))
        for _ in range(passes):
            before = np.asarray(model.posterior_mean.value)
            update()
            if np.abs(model.posterior_mean.value - before).max() < 1e-7:
                break
        return -float(gradient()[1][0])

    run(100)
    lengthscales = iter(5 * 1.1 ** np.arange(9))
    return measure(run)


def elsewhere(python, call):
    """The result of a call in this module, by another interpreter."""
    code = f"import json, benchmarks.sites as m; print(json.dumps(m.{call}))"
    return json.loads(subprocess.check_output([python, "-c", code]).splitlines()[-1])


def gaussian(n):
    import_all(["jaxkern"], None)
    import jax

    import jaxkern as jk

    gp = jk.GP(jk.Matern32(5.0, 1.0), jk.ConstantMean(1.0), 0.5, jk.StateSpace())
    step, data = jax.jit(jax.value_and_grad(jk.log_marginal_likelihood)), jax.device_put(series(n))
    return measure(lambda: jax.block_until_ready(step(gp, *data)) and None)


def births(drift):
    """Daily births in the USA before 1988, and a forecast of that year. The week drifts."""
    import jaxkern as jk

    table = dataset("births").assign(date=lambda table: pd.to_datetime(table.date))
    past, future = table[table.date < "1988"], table[table.date >= "1988"]
    began = time.perf_counter()
    week = getattr(jk, drift)() * jk.Periodic(period=7)
    kernel = jk.Periodic(period=365.25) + week + jk.Matern12()
    gp = jk.LatentGP(
        jk.Columns(kernel, ["date"]),
        jk.NegativeBinomial(),
        jk.Trend(["date", "holiday"]),
        inference=jk.StateSpace(),
    )
    periods = ["kernel.kernel.kernels[0].period", "kernel.kernel.kernels[1].kernels[1].period"]
    result = jk.fit(gp, past, past.births, frozen=periods, progress=False)
    forecast = jk.predict(jk.condition(result.model, past, past.births), future, noisy=True)
    (lower, upper), truth = forecast.interval(0.95), future.births.to_numpy()
    return {
        "seconds": time.perf_counter() - began,
        "likelihood": -float(result.losses[-1]),
        "RMSE of the logarithm": np.sqrt(np.mean(np.log(forecast.mean / truth) ** 2)),
        "coverage": np.mean((lower <= truth) & (truth <= upper)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["first", "series", "births"])
    parser.add_argument("--released")
    parser.add_argument("--bayesnewton")
    options = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    if "first" in options.workloads:
        sides = {method: (first_labels, method) for method in ("Variational", "Laplace")}
        if options.released:
            sides["Laplace at PATH"] = first_labels, "Laplace", options.released
        compare("fit, condition and predict on 200 labels", sides, 3)
    if "series" in options.workloads:
        sides = {"Gaussian": isolated(gaussian, 10**6), "Poisson": isolated(counts, 10**6)}
        report("Matern32 under StateSpace on 1,000,000 rows, with the gradient", sides)
    if options.bayesnewton:
        sides = {"jaxkern": isolated(counts, 10**5)} | {
            name: elsewhere(options.bayesnewton, f"bayesnewton(10**5, {passes})")
            for name, passes in [("BayesNewton", 100), ("BayesNewton, one update", 1)]
        }
        report("The same counts on 100,000 rows", sides, rtol=1e-3)
    if "births" in options.workloads:
        report(
            "The whole job on births", {k: isolated(births, k) for k in ("Matern12", "Matern32")}
        )


if __name__ == "__main__":
    main()

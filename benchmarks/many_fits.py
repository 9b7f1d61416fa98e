"""Many small fits under `vmap`, with compilation, beside a loop of scikit-learn's."""

import argparse
import warnings

import numpy as np

from benchmarks.harness import isolated, measure, report

ROWS = 50
STARTS = 4  # jaxkern's, without the probes and the last start, which it mostly gives up


def data(count):
    rng = np.random.default_rng(0)
    X, frequency = np.linspace(0, 10, ROWS), rng.uniform(0.5, 2, (count, 1))
    return X, np.sin(frequency * X) + 0.2 * rng.normal(size=(count, ROWS))


def ours(count):
    import jax

    import jaxkern as jk

    jax.config.update("jax_enable_x64", True)
    (X, Y), gp = data(count), jk.GP(jk.RBF())
    fits = jax.vmap(lambda y: jk.fit(gp, X, y).losses[-1])
    found = measure(lambda: -np.mean(np.asarray(fits(Y))), 1)
    return {"seconds": found["first"], "warm": found["seconds"], "likelihood": found["value"]}


def theirs(count, starts):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    warnings.simplefilter("ignore")
    X, Y = data(count)
    kernel = kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel()
    gp = GaussianProcessRegressor(kernel, n_restarts_optimizer=starts - 1, random_state=0)
    found = measure(lambda: [gp.fit(X[:, None], y).log_marginal_likelihood_value_ for y in Y], 0)
    return {"seconds": found["first"], "likelihood": np.mean(found["value"])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[100, 1000])
    for count in parser.parse_args().counts:
        results = {"jaxkern": isolated(ours, count)}
        results |= {f"scikit-learn, {s} starts": isolated(theirs, count, s) for s in (STARTS, 1)}
        report(f"{count:,} fits of {ROWS} rows", results)

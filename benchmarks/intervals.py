"""The cost of `infer`: `python -m benchmarks.intervals [100] [1000] [5000] [nuts]`.

Each side runs in a fresh process with no persistent cache. NUTS has the same prior, and runs until
its quantiles are as near those of a dense grid as `infer`'s are.
"""

import argparse
import os
import time

import numpy as np
from scipy import special

from benchmarks.harness import isolated, measure, report

QUERIES, CENTRES = np.linspace(0, 12, 50), np.array([0.5, 0, -1.5])


def data(n, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 10, n)
    return X, np.sin(X) + 0.1 * X + 0.5 * rng.normal(size=n)


def workflow(integrates, n):
    import jaxkern as jk

    gp, (X, y) = jk.GP(jk.RBF(), jk.ConstantMean()), data(n)
    posterior = jk.infer(gp, X, y) if integrates else jk.condition(jk.fit(gp, X, y).model, X, y)
    return np.array(jk.predict(posterior, QUERIES).interval())


def timed(integrates, n, rounds):
    """The first call, and then the warm ones of both sides in turn, since the machine drifts."""
    import jaxkern  # noqa: F401

    def once(integrates):
        return measure(lambda: workflow(integrates, n), 0)["first"]

    found = {"seconds": once(integrates)}
    if rounds:
        warm = [(once(False), once(True)) for _ in range(rounds + 1)][1:]
        found |= dict(zip(("warm fit", "warm infer"), np.median(warm, axis=0), strict=True))
    return found


def moments(X, y, logs):
    """The log posterior of each row of logarithms, and f's mean and deviation, in NumPy."""
    found = np.empty(len(logs)), *np.empty((2, len(logs), len(QUERIES)))
    for length in np.unique(logs[:, 0]):
        rows = logs[:, 0] == length
        variance, noise = np.exp(logs[rows, 1:]).T[..., None]
        K, cross = (np.exp(-(((a[:, None] - X) / np.exp(length)) ** 2) / 2) for a in (X, QUERIES))
        values, U = np.linalg.eigh(K)
        D, h, cross = 1 / (variance * values + noise), U.sum(axis=0), cross @ U
        G = D @ h[:, None] ** 2
        level = D @ (h * (y @ U))[:, None] / G
        r, rest = y @ U - level * h, 1 - variance * (D * h) @ cross.T
        found[0][rows] = ((np.log(D) - D * r**2).sum(axis=1) - np.log(G[:, 0])) / 2
        found[1][rows] = level + variance * (D * r) @ cross.T
        found[2][rows] = np.sqrt(variance - variance**2 * D @ cross.T**2 + rest**2 / G)
    return found[0] - ((logs - CENTRES) ** 2).sum(axis=1) / 2, found[1], found[2]


def error_against_a_grid(X, y):
    """The root mean square by which the ends of 95% intervals miss their probabilities."""
    axes = np.linspace(-1.5, 2.5, 40), np.linspace(-4, 5, 30), np.linspace(-2.4, -0.4, 20)
    logs, means, stds = moments(X, y, np.stack(np.meshgrid(*axes), -1).reshape(-1, 3))
    weights = special.softmax(logs)

    def error(ends):
        below = np.array([weights @ special.ndtr((end - means) / stds) for end in np.array(ends)])
        return np.sqrt(np.mean((below - [[0.025], [0.975]]) ** 2))

    return error


SEEDS = range(4)


def by_infer():
    import jax.numpy as jnp

    import jaxkern as jk

    def log_prior(gp):
        logs = jnp.log(jnp.array([gp.kernel.lengthscale, gp.kernel.variance, gp.noise_variance]))
        return -jnp.sum((logs - CENTRES) ** 2 / 2 + logs)

    def run(X, y):
        posterior = jk.infer(jk.GP(jk.RBF(), jk.ConstantMean()), X, y, log_prior=log_prior)
        return np.array(jk.predict(posterior, QUERIES).interval())

    found = [measure(lambda seed=seed: run(*data(100, seed)), 3) for seed in SEEDS]
    errors = [error_against_a_grid(*data(100, s))(found[s]["value"]) for s in SEEDS]
    seconds = np.mean([each["seconds"] for each in found])
    return {"first": found[0]["first"], "seconds": seconds, "error": np.mean(errors)}


def by_nuts(target):
    """NUTS on the same three logarithms, with 200 steps of warm-up and ever more draws."""
    import jax
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions, infer

    import jaxkern as jk
    from jaxkern.prediction import mixed

    jax.config.update("jax_enable_x64", True)

    def build(logs):
        return jk.GP(jk.RBF(*jnp.exp(logs[:2])), jk.Trend(), jnp.exp(logs[2]))

    def model(X, y):
        logs = numpyro.sample("logs", distributions.Normal(CENTRES, 1))
        numpyro.factor("y", jk.log_marginal_likelihood(build(logs), X, y))

    def ends(key, X, y, count):
        # Under one `jit`, NumPyro compiles nothing again for new data.
        mcmc = infer.MCMC(infer.NUTS(model), num_warmup=200, num_samples=count, progress_bar=False)
        mcmc.run(key, X, y)
        draws = mcmc.get_samples()["logs"]
        each = jax.lax.map(lambda v: jk.predict(jk.condition(build(v), X, y), QUERIES), draws)
        return mixed(jnp.full(count, 1 / count), each).interval()

    errors = [error_against_a_grid(*data(100, seed)) for seed in SEEDS]
    for count in (50, 200, 800):
        run, times, found = jax.jit(ends, static_argnums=3), [], []
        for seed in SEEDS:
            began = time.perf_counter()
            result = np.array(run(jax.random.key(seed), *data(100, seed), count))
            times.append(time.perf_counter() - began)
            found.append(errors[seed](result))
        if np.mean(found) <= target:
            break
    return {
        "first": times[0],
        "seconds": np.mean(times[1:]),
        "error": np.mean(found),
        "draws": count,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["100", "1000", "5000", "nuts"])
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    for name in parser.parse_args().workloads:
        if name == "nuts":
            ours = isolated(by_infer)
            report(
                "To one accuracy, 100 rows",
                {"infer": ours, "NUTS": isolated(by_nuts, ours["error"])},
            )
        else:
            n = int(name)
            rounds = (
                15 if n <= 100 else 1 if n <= 1000 else 0
            )  # beyond, compiling is next to nothing
            results = {
                "fit": isolated(timed, False, n, 0),
                "infer": isolated(timed, True, n, rounds),
            }
            report(f"The first posterior and its intervals, {n} rows", results)


if __name__ == "__main__":
    main()

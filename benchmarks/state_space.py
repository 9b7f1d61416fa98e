"""Likelihood and gradient at uneven times, beside tinygp and celerite2.

The workloads are one Matern32 process, and a trend with a drifting season on a tenth of the rows.

Usage: python -m benchmarks.state_space [rows]
"""

import sys

import numpy as np
import scipy.special

from benchmarks.harness import isolated, measure, report

PARAMETERS = np.array([2.0, 1.5, 0.1])  # lengthscale, variance, noise variance
SEASONAL = np.array([300.0, 1.5, 100.0, 0.8, 2 * np.pi, 0.1])
HARMONICS = 7  # of a Periodic kernel with unit lengthscale, which leave out 8e-8 of it


def data(n, shuffled):
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, n / 10, n))
    y = np.sin(t) + 0.3 * rng.standard_normal(n)
    order = rng.permutation(n) if shuffled else slice(None)
    return t[order], y[order]


def jaxkern_likelihood():
    import jaxkern as jk

    def likelihood(p, t, y):
        gp = jk.GP(jk.Matern32(p[0], p[1]), noise_variance=p[2], inference=jk.StateSpace())
        return jk.log_marginal_likelihood(gp, t, y)

    return likelihood


def tinygp_likelihood():
    import tinygp

    def likelihood(p, t, y):
        kernel = tinygp.kernels.quasisep.Matern32(scale=p[0], sigma=p[1] ** 0.5)
        return tinygp.GaussianProcess(kernel, t, diag=p[2], assume_sorted=True).log_probability(y)

    return likelihood


def celerite2_likelihood():
    import celerite2.jax

    def likelihood(p, t, y):
        # Its Matern32 is the limit of a damped oscillator as eps vanishes.
        kernel = celerite2.jax.terms.Matern32Term(sigma=p[1] ** 0.5, rho=p[0], eps=1e-3)
        gp = celerite2.jax.GaussianProcess(kernel)
        gp.compute(t, diag=p[2], check_sorted=False)
        return gp.log_likelihood(y)

    return likelihood


def jaxkern_seasonal(harmonics=HARMONICS):
    import jaxkern as jk

    def likelihood(p, t, y):
        kernel = jk.Matern32(p[0], p[1]) + jk.Matern12(p[2], p[3]) * jk.Periodic(period=p[4])
        gp = jk.GP(kernel, noise_variance=p[5], inference=jk.StateSpace(harmonics=harmonics))
        return jk.log_marginal_likelihood(gp, t, y)

    return likelihood


def jaxkern_seasonal_by_default():
    import jaxkern as jk

    return jaxkern_seasonal(jk.StateSpace().harmonics)


def tinygp_seasonal():
    import tinygp
    from tinygp.kernels import quasisep

    def likelihood(p, t, y):
        # The same 17 states: each harmonic is a damped cosine.
        shares = scipy.special.ive(np.arange(HARMONICS + 1), 1)
        kernel = quasisep.Matern32(p[0], p[1] ** 0.5) + quasisep.Exp(
            p[2], (p[3] * shares[0]) ** 0.5
        )
        for j in range(1, HARMONICS + 1):
            kernel += quasisep.Celerite(2 * p[3] * shares[j], 0.0, 1 / p[2], 2 * np.pi * j / p[4])
        return tinygp.GaussianProcess(kernel, t, diag=p[5], assume_sorted=True).log_probability(y)

    return likelihood


def run(build, n, shuffled=False, parameters=PARAMETERS):
    import jax

    jax.config.update("jax_enable_x64", True)
    step = jax.jit(jax.value_and_grad(build()))
    arguments = jax.device_put((parameters, *data(n, shuffled)))
    return measure(lambda: np.hstack(step(*arguments)), repeats=3)


if __name__ == "__main__":
    n = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    results = {
        "jaxkern": isolated(run, jaxkern_likelihood, n),
        "jaxkern, shuffled rows": isolated(run, jaxkern_likelihood, n, True),
        "tinygp": isolated(run, tinygp_likelihood, n),
        "celerite2": isolated(run, celerite2_likelihood, n),
    }
    report(f"Matern32, n = {n:,}: likelihood and gradient", results, rtol=1e-5)
    builds = {
        "jaxkern, 17 states": jaxkern_seasonal,
        "jaxkern, default harmonics": jaxkern_seasonal_by_default,
        "tinygp, 17 states": tinygp_seasonal,
    }
    results = {name: isolated(run, b, n // 10, False, SEASONAL) for name, b in builds.items()}
    report(f"A trend and a season, n = {n // 10:,}: likelihood and gradient", results, rtol=1e-5)

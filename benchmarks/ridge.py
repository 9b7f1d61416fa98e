"""Kernel ridge regression beside scikit-learn: `python -m benchmarks.ridge`."""

import numpy as np

from benchmarks.harness import isolated, measure, report

LENGTHSCALE, RIDGE = 2.0, 0.1


def data(n):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, 8))
    return X, np.sin(X.sum(axis=1)) + 0.1 * rng.standard_normal(n)


def ours(n):
    import jax

    import jaxkern as jk

    jax.config.update("jax_enable_x64", True)
    X, y = data(n)
    return measure(
        lambda: np.array(jk.kernel_ridge(jk.RBF(LENGTHSCALE), X, y, RIDGE).coefficients), 3
    )


def scikit_learn(n):
    from sklearn.kernel_ridge import KernelRidge

    X, y = data(n)
    model = KernelRidge(alpha=RIDGE, kernel="rbf", gamma=0.5 / LENGTHSCALE**2)
    return measure(lambda: model.fit(X, y).dual_coef_, 3)


if __name__ == "__main__":
    results = {"jaxkern": isolated(ours, 5000), "scikit-learn": isolated(scikit_learn, 5000)}
    report("kernel_ridge, RBF, n = 5,000, d = 8", results, rtol=1e-8)

"""Kernel ridge regression beside scikit-learn: `python -m benchmarks.ridge [rows]`.

With a number of rows, the problem is over the span of 1,000 of them. scikit-learn then needs about
17 kB of memory for each row.
"""

import sys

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


def ours_in_span(n, ridges=None):
    """One call, with its compilation: the fit, or the leave-one-out errors of so many ridges."""
    import jaxkern as jk

    X, y = data(n)
    kernel, solver = jk.RBF(LENGTHSCALE), jk.Sparse(X[:1000])

    def run():
        if ridges is None:
            return np.array(
                jk.evaluate(jk.kernel_ridge(kernel, X, y, RIDGE, solver=solver), X[-99:])
            )
        np.array(jk.kernel_ridge_loo(kernel, X, y, np.logspace(-4, 2, ridges), solver=solver))

    return measure(run, 0)


def nystroem(n):
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge

    X, y = data(n)

    def run():
        features = Nystroem(gamma=0.5 / LENGTHSCALE**2, n_components=1000).fit(X[:1000])
        model = Ridge(RIDGE, fit_intercept=False, copy_X=False).fit(features.transform(X), y)
        return model.predict(features.transform(X[-99:]))

    return measure(run, 0)


if __name__ == "__main__":
    if sys.argv[1:]:
        n = int(sys.argv[1])
        results = {
            "jaxkern": isolated(ours_in_span, n),
            "25 ridges by leave-one-out": isolated(ours_in_span, n, 25),
            "scikit-learn": isolated(nystroem, n),
        }
        report(f"kernel_ridge on 1,000 centres, RBF, n = {n:,}, d = 8", results, rtol=1e-5)
    else:
        results = {"jaxkern": isolated(ours, 5000), "scikit-learn": isolated(scikit_learn, 5000)}
        report("kernel_ridge, RBF, n = 5,000, d = 8", results, rtol=1e-8)

"""`svm` and `kernel_pca` beside scikit-learn's SVC (libsvm) and KernelPCA, with an RBF kernel."""

import argparse

import numpy as np

from benchmarks.harness import isolated, measure, report

TOL = 1e-4  # for both classifiers, which measure it alike


def problem(n, d):
    """A curved boundary with noisy labels, 200 further rows to ask about, and a lengthscale."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n + 200, d))
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, -1] + 0.5 * rng.normal(size=len(X)) > 0
    return X[:n], y[:n], X[n:], np.sqrt(d / 2)


def _jaxkern():
    import jax

    jax.config.update("jax_enable_x64", True)
    import jaxkern

    return jaxkern


def svm_jaxkern(n, d, C):
    jk = _jaxkern()
    X, y, Z, lengthscale = problem(n, d)
    result = measure(lambda: jk.svm(jk.RBF(lengthscale), X, y, C=C, tol=TOL), repeats=1)
    return result | {"value": np.asarray(jk.evaluate(result["value"].value, Z))}


def svm_sklearn(n, d, C):
    from sklearn.svm import SVC

    X, y, Z, lengthscale = problem(n, d)
    model = SVC(C=C, gamma=0.5 / lengthscale**2, tol=TOL, cache_size=1000)
    return measure(lambda: model.fit(X, y), repeats=0) | {"value": model.decision_function(Z)}


def pca_jaxkern(n, d, k):
    jk = _jaxkern()
    X, _, Z, lengthscale = problem(n, d)
    result = measure(lambda: jk.kernel_pca(jk.RBF(lengthscale), X, k), repeats=3)
    return result | {"value": np.asarray(jk.evaluate(result["value"], Z))}


def pca_sklearn(n, d, k):
    from sklearn.decomposition import KernelPCA

    X, _, Z, lengthscale = problem(n, d)
    model = KernelPCA(k, kernel="rbf", gamma=0.5 / lengthscale**2, random_state=0)
    return measure(lambda: model.fit(X), repeats=3) | {"value": model.transform(Z)}


def compare(title, ours, theirs, args, rtol):
    results = {"jaxkern": isolated(ours, *args), "scikit-learn": isolated(theirs, *args)}
    report(title, results, rtol)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["svm", "pca"])
    only = parser.parse_args().only
    if only != "pca":
        for d, C in [(2, 1.0), (8, 1.0), (8, 30.0)]:
            title = f"svm, n = 10,000, d = {d}, C = {C:g}"
            compare(title, svm_jaxkern, svm_sklearn, (10_000, d, C), 1e-3)
    if only != "svm":
        for d in (2, 8):
            title = f"kernel_pca, n = 5,000, d = {d}, 5 components"
            compare(title, pca_jaxkern, pca_sklearn, (5_000, d, 5), 1e-6)

"""The files in format_1/ were written by the first release from `objects()`. Never rewrite them."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxkern as jk
from tests.problems import Cauchy, assert_trees_close

FOLDER = Path(__file__).with_name("format_1")
STORED = json.loads(FOLDER.with_name("format_1_answers.json").read_text())
X, y = np.array([0.0, 1.0, 2.0, 4.0]), np.array([1.0, 0.0, 1.0, 1.0])
QUERIES = np.array([1.0, 3.0])


def kernels():
    ring = np.roll(np.eye(5), 1, axis=0) + np.roll(np.eye(5), -1, axis=0)
    return [
        jk.RBF(2, 3) + jk.Matern12(2) * jk.Matern32(3) + 2 * jk.Matern52([4]),
        jk.RationalQuadratic(2, 3, 4) + jk.Periodic(2, 3, 5) + jk.Constant(2) + jk.Brownian(2),
        jk.Exponentiated(jk.Linear(0.1)) + jk.Columns(jk.Polynomial(2, 0), [0]) ** 2,
        jk.GraphDiffusion(ring, 2) + jk.GraphMatern(ring, 2) + jk.Categorical(5) + jk.Spectrum(1),
        jk.SpectralMixture([0.1, 0.3]) + jk.ArcCosine(1),
    ]


def model(method="exact"):
    if method == "laplace":
        return jk.LatentGP(jk.RBF(2), jk.Bernoulli())
    inference = {
        "exact": jk.Exact(),
        "iterative": jk.Iterative(tol=1e-10),
        "sparse": jk.Sparse([0.5, 3]),
        "state_space": jk.StateSpace(),
    }[method]
    return jk.GP(jk.Matern32(2), jk.LinearMean([0.1], 0.2), 0.1, inference)


def models():
    return [model(), jk.LatentGP(jk.RBF(2), jk.Poisson(), jk.ConstantMean(1))]


METHODS = ["exact", "iterative", "sparse", "state_space", "laplace"]


def results():
    """What else the library returns. Their classes are not all exported, but they can be saved."""
    posterior = jk.condition(jk.GP(jk.RBF(2) + jk.Linear()), X, y)
    return {
        "component": jk.component(posterior, 0),
        "diagnostics": jk.diagnose(model("iterative"), X, y),
        "draws": jk.sample_functions(jax.random.key(0), posterior, 2, num_features=4),
        "fit": jk.fit(jk.GP(jk.RBF(2)), X, y, frozen=lambda gp: gp.kernel),
        "labels": jk.predict(model("laplace"), QUERIES, noisy=True),
        "prediction": jk.predict(posterior, QUERIES),
        "solution": jk.svm(jk.RBF(), X, y),
    }


def product(params, x, z):
    return params["weight"] * jnp.sum(x * z)


def with_own_code(size=2.0):
    kernel = jk.Warped(Cauchy(size, 3.0), jnp.log1p) + jk.FunctionKernel(product, {"weight": size})
    return jk.GP(kernel, mean=jnp.sum)


def objects():
    yield "results", results()
    yield "own_code", with_own_code()
    yield "kernels", kernels()
    yield "models", models()
    yield "function", jk.KernelFunction(jk.RBF(), X, y, jk.ConstantMean(2))
    for method in METHODS:
        yield f"posterior_{method}", jk.condition(model(method), X, y)


def answers(name):
    """What the objects in a file compute. The first release's answers are stored."""
    saved = jk.load(FOLDER / f"{name}.jk", like=with_own_code(9.0))
    if name == "kernels":
        return [jk.gram(kernel, X) for kernel in saved]
    if name == "models":
        return [jk.log_marginal_likelihood(model, X, y) for model in saved]
    prediction = jk.predict(saved, QUERIES)
    return [prediction.mean, prediction.variance]


NAMES = ["kernels", "models", "own_code", *(f"posterior_{method}" for method in METHODS)]


@pytest.mark.parametrize("name", NAMES)
def test_saved_objects_give_the_first_releases_numbers(name):
    np.testing.assert_allclose(answers(name), STORED[name], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_posterior_has_converged_and_can_be_saved_again(method, tmp_path):
    saved = jk.load(FOLDER / f"posterior_{method}.jk")
    jk.save(tmp_path / "again.jk", saved)
    assert saved.converged
    assert_trees_close(jk.load(tmp_path / "again.jk"), saved, 0)


def test_saved_results_keep_their_meaning():
    saved = jk.load(FOLDER / "results.jk")
    rbf = np.exp(-(np.subtract.outer(QUERIES, X) ** 2) / 8)
    K = np.exp(-(np.subtract.outer(X, X) ** 2) / 8) + np.outer(X, X)
    alpha = np.linalg.solve(K + np.eye(4), y)
    assert_trees_close(jk.predict(saved["component"], QUERIES).mean, rbf @ alpha)
    assert_trees_close(saved["prediction"].mean, (rbf + np.outer(QUERIES, X)) @ alpha)
    assert_trees_close(saved["labels"].log_density([0, 1]), np.log([0.5, 0.5]), 1e-7)
    assert_trees_close(saved["diagnostics"].value, STORED["models"][0], 1e-6)
    fit = saved["fit"]
    C = K - np.outer(X, X) + float(fit.model.noise_variance) * np.eye(4)
    assert_trees_close(-fit.losses[-1], scipy.stats.multivariate_normal(cov=C).logpdf(y))
    assert saved["solution"].converged and saved["solution"].value(4.0) > 0
    assert_trees_close(saved["draws"].evaluate(QUERIES), np.loadtxt(FOLDER / "draws.txt"))


def test_a_saved_function_has_its_closed_form_in_a_new_process():
    program = """
import sys, jax, jaxkern as jk
jax.config.update("jax_enable_x64", True)
print(float(jk.load(sys.argv[1])(3.0)))
"""
    printed = subprocess.check_output([sys.executable, "-c", program, FOLDER / "function.jk"])
    np.testing.assert_allclose(json.loads(printed), 2 + np.exp(-((3 - X) ** 2) / 2) @ y)

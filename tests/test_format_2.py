"""The files in format_2/ were written by release 0.2 from `objects()`. Never rewrite them."""

import json
import pickle
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.core.parameters import replace
from jaxkern.io.names import CLASSES

FOLDER = Path(__file__).with_name("format_2")
X, y = np.array([0.0, 1.0, 2.0, 4.0]), np.array([1.0, 0.0, 2.0, 1.0])
QUERIES, Y = np.array([1.5, 3.0]), np.c_[y, y[::-1] ** 2]
FRAME = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=4), "shop": list("abba")})
KEY, KERNEL = jax.random.key(0), jk.Matern32(2)


def basis(x):
    return jnp.append(1, x)


class Logistic(jk.Likelihood):
    def log_density(self, y, f):
        return jax.scipy.stats.logistic.logpdf(y, f)


LIKE = {"trend": jk.Trend(basis), "density": Logistic()}


def latent(likelihood, inference, kernel=KERNEL, mean=jk.ZeroMean()):
    return jk.condition(jk.LatentGP(kernel, likelihood, mean, inference=inference), X, y)


def gaussian(inference, kernel=KERNEL, mean=jk.ZeroMean()):
    return jk.condition(jk.GP(kernel, mean, 0.1, inference), X, y)


def objects():
    """Each file's name and contents."""
    slopes, pair = jk.observe.stack(X[:2], jk.observe.derivatives(X[2:])), (KERNEL, jk.RBF())
    outputs, dated = jk.MultiOutputGP(KERNEL, 2), jk.Columns(KERNEL, [0])
    posteriors = {
        "trend": gaussian(jk.Exact(), jk.Matern(2, 1, 0.8) + jk.Spherical(3), LIKE["trend"]),
        "vecchia": gaussian(jk.Vecchia(2, rank=0), mean=jk.Trend()),
        "level": gaussian(jk.Exact(), mean=jk.Trend()),
        "cached": gaussian(jk.Iterative(cache=True)),
        "seasonal": gaussian(jk.StateSpace(harmonics=6), KERNEL * jk.Periodic(2) + jk.Linear()),
        "slopes": jk.condition(jk.GP(KERNEL, noise_variance=[0.1, 0.2]), slopes, y),
        "outputs": jk.condition(outputs, X, Y),
        "gaps": jk.condition(outputs, X, Y, where=Y > 0),
        "neighbours": jk.condition(jk.GP(KERNEL, inference=jk.Vecchia(2, rank=0)), slopes, y),
        "neighbours_outputs": jk.condition(
            jk.MultiOutputGP(KERNEL, 2, inference=jk.Vecchia(2, rank=0)), X, Y
        ),
        "counts": latent(jk.NegativeBinomial(0.5), jk.Laplace()),
        "robust": latent(jk.StudentT(), jk.Variational([0.5, 3])),
        "classes": latent(jk.Softmax(3), jk.Variational()),
        "varying": latent(jk.Heteroscedastic(), jk.Variational(), pair, (jk.ConstantMean(),) * 2),
        "frame": jk.condition(jk.GP(dated * jk.Columns(jk.Categorical(2), [1])), FRAME, y),
    }
    f, fitted = jk.KernelFunction(KERNEL, slopes), jk.fit(jk.GP(KERNEL), X, y, frozen="kernel")
    images = jk.Convolutional(jk.RBF(), (1, 2), [[[0.5]], [[2.0]]])
    return posteriors | {
        "density": jk.predict(jk.LatentGP(KERNEL, Logistic()), QUERIES, noisy=True),
        "kernels": [jk.Geographic(jk.Matern12(500)), images, jk.Columns(jk.Coregional(5), [0])],
        "results": {
            "fit": fitted,
            "summary": jk.summary(fitted.model, X, y, frozen="kernel"),
            "solution": jk.min_norm(f, lambda f, _: {"level": jk.evaluate(f, slopes) - y}),
            "draws": jk.sample_functions(KEY, gaussian(jk.Exact()), 2, num_features=8),
            "part": jk.component(gaussian(jk.Exact(), KERNEL + jk.RBF(), jk.ConstantMean(1)), 0),
            "detail": jk.component(gaussian(jk.Exact(), KERNEL + jk.RBF(), jk.Trend()), 0),
            "functions": [posteriors[name].mean_function for name in ("level", "varying")],
            "prediction": jk.predict(posteriors["robust"], QUERIES, noisy=True),
        },
    }


def answers(name, saved):
    """Numbers that rest on all of an object."""
    if name == "kernels":
        found = [jk.gram(kernel, Y) for kernel in saved]
    elif name == "density":
        found = [saved.log_density([0.0, 1.0])]
    elif name == "results":
        solution = saved["solution"]
        found = [
            saved["fit"].model.noise_variance,
            saved["summary"].standard_errors.noise_variance,
            [solution.value(1.5), solution.violation, *solution.multipliers["equalities"]["level"]],
            saved["draws"].evaluate(QUERIES),
            jk.predict(saved["part"], QUERIES).mean,
            jk.predict(saved["detail"], QUERIES).variance,
            *(f(1.5) for f in saved["functions"]),
            saved["prediction"].log_density([0.0, 1.0]),
        ]
    else:
        prediction = jk.predict(saved, FRAME[1:3] if name == "frame" else QUERIES)
        found = [prediction.mean, prediction.variance]
    return np.concatenate([np.ravel(np.asarray(part)) for part in found]).tolist()


STORED = json.loads((FOLDER / "answers.json").read_text())


@pytest.mark.parametrize("name", STORED)
def test_a_file_gives_the_answers_that_it_gave_when_it_was_saved(name):
    saved = jk.load(FOLDER / f"{name}.jk", like=LIKE.get(name))
    assert_allclose(answers(name, saved), STORED[name], rtol=1e-7, atol=1e-9)


def test_a_prediction_under_a_users_likelihood_is_saved_and_pickled(tmp_path):
    prediction = jk.predict(jk.LatentGP(KERNEL, Logistic()), QUERIES, noisy=True)
    jk.save(tmp_path / "density.jk", prediction)
    loaded = jk.load(tmp_path / "density.jk", like=Logistic())
    for copy in (loaded, pickle.loads(pickle.dumps(prediction, protocol=4))):
        assert_allclose(answers("density", copy), STORED["density"])


def test_every_saved_class_is_in_a_file_of_a_release():
    paths = FOLDER.parent.glob("format_*/*.jk")
    text = "".join(zipfile.ZipFile(path).read("jaxkern.json").decode() for path in paths)
    absent = {name for name in CLASSES if f'"class": "{name}"' not in text}
    assert not absent


def test_a_vecchia_posterior_that_was_saved_as_an_exact_one_has_no_error():
    exact = jk.condition(jk.GP(KERNEL), X, y)
    saved = replace(exact, model=jk.GP(KERNEL, inference=jk.Vecchia(rank=0)))
    found = jk.diagnose(saved)
    assert found.converged and found.likelihood_error == found.mean_error == 0

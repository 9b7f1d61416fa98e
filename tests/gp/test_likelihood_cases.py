"""Default fits on raw units, with known answers."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import jaxkern as jk
from jaxkern.sklearn import GPClassifier

pytestmark = [pytest.mark.slow, pytest.mark.heavy]


def fitted(gp, X, y, **options):
    return jk.condition(jk.fit(gp, X, y, **options).model, X, y)


def test_a_run_of_zeros_has_a_small_rate_and_laplace_is_refused():
    x = np.linspace(0, 10, 60)
    y = np.where(x < 5, 0, np.random.default_rng(0).poisson(50, 60))
    parts = jk.RBF(), jk.Poisson(), jk.ConstantMean()
    posterior = fitted(jk.LatentGP(*parts), x, y)
    assert jk.predict(posterior, [0.0], noisy=True).mean[0] < 0.5
    with pytest.raises(jk.ConvergenceError, match="Variational"):
        fitted(jk.LatentGP(*parts, inference=jk.Laplace()), x, y)


@pytest.mark.release
def test_student_t_passes_neals_outliers_by(dataset):
    table, x = dataset("neal_outliers").query("test == 0"), np.linspace(-2.7, 2.7, 200)
    gp = jk.LatentGP(jk.RBF(), jk.StudentT(4.0), inference=jk.Variational())
    found = jk.predict(fitted(gp, table.x, table.y, frozen="likelihood.df"), x).mean
    truth = 0.3 + 0.4 * x + 0.5 * np.sin(2.7 * x) + 1.1 / (1 + x**2)
    assert np.sqrt(np.mean((found - truth) ** 2)) <= 0.06


@pytest.mark.release
def test_varying_noise_predicts_mcycle_better_than_constant_noise(dataset):
    x, y = dataset("mcycle").to_numpy().T
    kernels, means = (jk.RBF(), jk.RBF()), (jk.ConstantMean(), jk.ConstantMean())
    varying = jk.LatentGP(kernels, jk.Heteroscedastic(), means, inference=jk.Variational())
    scores, covered = np.zeros((2, len(x))), np.zeros(len(x))
    for kept in np.arange(len(x)) % 10 != np.arange(10)[:, None]:
        for i, gp in enumerate([jk.GP(jk.RBF(), jk.ConstantMean()), varying]):
            posterior = jk.condition(jk.fit(gp, x, y, where=kept).model, x, y, where=kept)
            prediction = jk.predict(posterior, x, noisy=True)
            scores[i, ~kept] = np.asarray(prediction.log_density(y))[~kept]
        lower, upper = map(np.asarray, prediction.interval())
        covered[~kept] = ((lower <= y) & (y <= upper))[~kept]
    assert scores[1].mean() >= scores[0].mean() + 0.2
    assert 0.9 <= covered.mean() <= 0.99


@pytest.mark.release
def test_softmax_classifies_the_digits():
    X, X_new, y, y_new = train_test_split(*load_digits(return_X_y=True), random_state=0)
    method = jk.Variational(jk.select_inducing_points(jk.RBF(40.0), X, 400))
    gp = jk.LatentGP(jk.RBF(1.0), jk.Softmax(10), inference=method)
    probabilities = jk.predict(fitted(gp, X, y, frozen="inference"), X_new, noisy=True).mean
    assert np.mean(np.argmax(probabilities, axis=1) == y_new) >= 0.975


@pytest.mark.parametrize("rows", [pytest.param(600, marks=pytest.mark.release), 150])
def test_the_adapter_takes_all_classes_at_once(rows):
    data = load_digits(return_X_y=True)
    X, X_new, y, y_new = train_test_split(*data, train_size=rows, random_state=0)
    classifier = GPClassifier(inference=jk.Variational()).fit(X, np.array(list("abcdefghij"))[y])
    assert len(classifier.posteriors_) == 1
    assert log_loss(y_new, classifier.predict_proba(X_new)) <= (0.2 if rows == 600 else 0.5)


def test_banana_agrees_with_gpytorch(dataset):
    # benchmarks/variational.py finds these by optimising GPyTorch's ApproximateGP.
    table = dataset("banana").to_numpy()
    method = jk.Variational(table[::20, :2])
    gp = jk.LatentGP(jk.RBF(0.8, 6.0), jk.Bernoulli(), inference=method)
    found = jk.predict(jk.condition(gp, table[:, :2], table[:, 2]), [[0.0, 0.0], [1.0, -1.0]])
    bound = jk.log_marginal_likelihood(gp, table[:, :2], table[:, 2])
    expected = [-141.86886, 5.66517, 2.44607, 1.53772, 0.35643]
    assert_allclose(np.hstack([bound, *jax.tree.leaves(found)]), expected, atol=2e-5)


@pytest.mark.release
def test_patches_tell_tall_rectangles_from_wide_ones(dataset):
    table = dataset("rectangles").sort_values("test", kind="stable")[:51_200]
    images = np.zeros((len(table), 28, 28))
    for image, (row, col, height, width, *_) in zip(images, table.to_numpy(), strict=True):
        image[row : row + height, col : col + width] = 1
        image[row + 1 : row + height - 1, col + 1 : col + width - 1] = 0
    X, y = images.reshape(-1, 784), table.label.to_numpy()
    patches = jk.select_patches(jk.RBF(), X[:1200], (28, 28), (3, 3), 35)  # all that there are
    f = jk.kernel_ridge(
        jk.Convolutional(jk.RBF(), (28, 28), patches), X[:1200], 2 * y[:1200] - 1, 1e-6
    )
    assert np.mean((jk.evaluate(f, X[1200:]) > 0) != y[1200:]) <= 0.01

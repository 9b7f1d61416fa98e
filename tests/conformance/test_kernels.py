"""A new kernel is one more line of KERNELS."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from tests.conformance.checks import assert_float32_holds, assert_transformations_hold, reloaded
from tests.problems import Cauchy, cloud, plain_gram

POINTS = cloud(6, 3)[0]
CODES = np.array([[0.0], [2], [1], [3], [2], [4]])
WORDS = jk.encode_strings(["banana", "bandana", "cabana", "nab", "", "anna"]).astype(float)
TABLE = pd.DataFrame({"site": list("acbdce"), "dose": POINTS[:, 0]})
RING = np.roll(np.eye(5), 1, axis=0) + np.roll(np.eye(5), -1, axis=0)


class Cosine(jk.Kernel):
    """A user's kernel with a fast path."""

    rate: jax.Array = jk.positive()

    def __call__(self, x, z):
        return jnp.cos(self.rate * jnp.sum(x - z))

    def _features(self, X):
        return self.rate * jnp.sum(X, axis=1)

    def _block(self, F, G):
        return jnp.cos(F[:, None] - G)


def weighted(params, x, z):
    return jnp.sum(params**2 * x * z)


KERNELS = {
    "RBF": (jk.RBF([1, 2, 3], 2), POINTS),
    "Matern12": (jk.Matern12(2, 3), POINTS),
    "Matern32": (jk.Matern32([1, 2, 3]), POINTS),
    "Matern52": (jk.Matern52(2, 3), POINTS),
    "Matern": (jk.Matern([1, 2, 3], 2, 0.8), POINTS),
    "Spherical": (jk.Spherical(4, 3), POINTS),
    "Geographic": (jk.Geographic(jk.Matern32(3000)), 20 * POINTS[:, :2]),
    "RationalQuadratic": (jk.RationalQuadratic(2, 3, 0.7), POINTS),
    "Periodic": (jk.Periodic(1.5, 2, 3), POINTS),
    "SpectralMixture": (jk.SpectralMixture([0.1, 0.3], 2), POINTS),
    "Linear": (jk.Linear(2), POINTS),
    "Constant": (jk.Constant(2), POINTS),
    "Polynomial": (jk.Polynomial(3, 4, 0.01), POINTS),
    "ArcCosine": (jk.ArcCosine(1, 2, 3), POINTS),
    "Brownian": (jk.Brownian(2), POINTS),
    "Categorical": (jk.Categorical(5, 2, 3), CODES),
    "Coregional": (jk.Coregional(5, 2, variance=[1, 2, 3, 4, 5]), CODES),
    "GraphDiffusion": (jk.GraphDiffusion(RING, 2), CODES),
    "GraphMatern": (jk.GraphMatern(RING, 2, normalized=True), CODES),
    "Spectrum": (jk.Spectrum(2, normalized=True), WORDS),
    "Convolutional": (jk.Convolutional(jk.RBF(2), (1, 3), POINTS[:3, None, 1:] / 2), POINTS),
    "Sum": (jk.RBF() + jk.Linear(), POINTS),
    "Product": (jk.RBF() * jk.Linear(), POINTS),
    "Scaled": (3 * jk.RBF() ** 2, POINTS),
    "Power": (jk.Matern32() ** 3, POINTS),
    "Exponentiated": (jk.Exponentiated(jk.RBF()), POINTS),
    "Columns": (jk.Columns(jk.RBF(), [2, 0]), POINTS),
    "Columns, by name": (
        jk.KernelFunction(jk.kernel_for(TABLE), TABLE).kernel,
        np.c_[CODES, POINTS[:, 0]],
    ),
    "Grouped": (jk.Grouped(jk.Matern32([1, 2]), 0), np.c_[[7, -3, 7, 308, -3, 7], POINTS[:, :2]]),
    "Warped": (jk.Warped(jk.RBF(), jnp.tanh), POINTS),
    "FunctionKernel": (jk.FunctionKernel(weighted, np.array([1.0, 2, 3])), POINTS),
    "a user's": (Cauchy(2, 3), POINTS),
    "a user's, with a fast path": (Cosine(0.7), POINTS),
}
each_kernel = pytest.mark.parametrize(("kernel", "X"), KERNELS.values(), ids=KERNELS)


def gram_on(X):
    return lambda kernel, dtype: jk.gram(kernel, X.astype(dtype)).ravel()


def test_every_exported_kernel_is_listed():
    classes = [getattr(jk, name) for name in jk.__all__ if name != "Kernel"]
    assert {c.__name__ for c in classes if isinstance(c, type) and issubclass(c, jk.Kernel)} <= set(
        KERNELS
    )


@each_kernel
def test_the_gram_matrix_and_its_diagonal_are_the_formulas(kernel, X):
    plain, diagonal = jax.jit(lambda k: (plain_gram(k, X, X), jk.gram_diagonal(k, X)))(kernel)
    assert_allclose(jk.gram(kernel, X), plain, atol=1e-12)
    assert_allclose(diagonal, np.diag(plain), atol=1e-12)
    assert np.linalg.eigvalsh(plain)[0] > -1e-12


@each_kernel
def test_jit_vmap_and_grad_hold(kernel, X):
    assert_transformations_hold(gram_on(X), kernel)


@each_kernel
def test_float32_holds(kernel, X):
    # Convolutional adds more to the diagonal of its references in float32.
    assert_float32_holds(gram_on(X), kernel, 2e-3 if type(kernel) is jk.Convolutional else 1e-5)


@each_kernel
def test_a_saved_kernel_gives_the_same_matrix(kernel, X, tmp_path):
    assert_array_equal(jk.gram(reloaded(kernel, tmp_path, kernel), X), jk.gram(kernel, X))

import jax
import numpy as np
import optax
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import jaxkern as jk

IMAGES = np.random.default_rng(0).integers(0, 2, (6, 4, 5)).astype(float)
X = IMAGES.reshape(6, -1)


def test_with_every_patch_as_a_reference_it_is_the_mean_over_all_pairs():
    patches = sliding_window_view(IMAGES, (2, 2), axis=(1, 2)).reshape(-1, 4)
    pairs = np.exp(-cdist(patches, patches, "sqeuclidean") / 2).reshape(6, 12, 6, 12)
    references = jk.select_patches(jk.RBF(), X, (4, 5), (2, 2), len(np.unique(patches, axis=0)))
    K = jk.gram(jk.Convolutional(jk.RBF(), (4, 5), references), X)
    assert_allclose(K, pairs.mean(axis=(1, 3)), rtol=1e-8)


def test_a_shape_counts_the_same_wherever_it_lies():
    images = np.zeros((2, 7, 7, 3))
    images[0, 1:3, 1], images[1, 3:5, 4] = [1, 2, 3], [1, 2, 3]
    references = jax.random.normal(jax.random.key(0), (5, 2, 2, 3))
    K = jk.gram(jk.Convolutional(jk.RBF(3), (7, 7, 3), references), images.reshape(2, -1))
    assert_allclose(K, K[0, 0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxkern.ConvergenceWarning")
def test_fit_trains_the_patches():
    gp = jk.GP(jk.Convolutional(jk.RBF(), (4, 5), IMAGES[:3, :2, :2] + 0.1), noise_variance=0.01)
    result = jk.fit(
        gp, X, X.mean(axis=1), optimizer=optax.adam(0.05), steps=20, frozen="kernel.kernel"
    )
    assert result.losses[-1] < result.losses[0]
    assert (result.model.kernel.patches != gp.kernel.patches).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.Convolutional(jk.RBF(), (4, 5), np.ones((2, 5, 5))), "must fit inside"),
        (lambda: jk.gram(jk.Convolutional(jk.RBF(), (4, 4), np.ones((2, 2, 2))), X), "16 pixels"),
        (lambda: jk.select_patches(jk.RBF(), X, (4, 5), (2, 2), 17), "only 1. different"),
    ],
)
def test_shapes_that_disagree_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()

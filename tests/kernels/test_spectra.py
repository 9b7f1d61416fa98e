import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.kernels.spectra import repeat

LAGS = np.r_[np.zeros((1, 2)), np.random.default_rng(0).uniform(-1, 1, (9, 2))]
KERNELS = [
    jk.RBF([0.5, 2.0], 1.5),
    jk.Matern12(0.8),
    jk.Matern32(0.8),
    jk.Matern52(0.8),
    jk.RationalQuadratic(0.5, alpha=0.1),
    jk.RationalQuadratic(0.5, alpha=1e6),
    jk.Periodic([0.7, 2.0], 1.2, [0.9, 1.7]),
    jk.SpectralMixture([[0.5, 1.0], [2.0, 0.1]], [1.0, 2.0], [0.3, 1.0]),
    jk.Columns(jk.Matern32(), [1]) ** 2 * (jk.Constant(0.5) + 0.7 * jk.Matern52()),
]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: type(kernel).__name__)
def test_the_waves_average_to_the_kernel(kernel):
    @jax.jit
    def draw(key):
        return repeat(lambda source: kernel._spectrum(source, 2), key, (), 100_000, float)

    omega, amplitude = map(np.asarray, draw(jax.random.key(0)))
    average = np.mean(amplitude**2 * np.cos(LAGS @ omega.T), axis=1)
    assert_allclose(average, jk.gram(kernel, LAGS)[0], atol=0.025)

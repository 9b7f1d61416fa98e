import jax
import mpmath
import numpy as np

from jaxkern.bayesopt.proposal import log_expected_improvement

GAPS = np.array([-50.0, -1.0, 0.0, 1.0, 3.999, 4.0, 4.001, 10.0, 40.0, 1e3, 1e8])


def test_log_expected_improvement_and_its_slope_are_accurate_far_from_the_best():
    with mpmath.workdps(60):
        z = [mpmath.mpf(-gap) for gap in GAPS]
        gains = [2 * (mpmath.npdf(t) + t * mpmath.ncdf(t)) for t in z]
        values = [float(mpmath.log(gain)) for gain in gains]
        slopes = [float(-mpmath.ncdf(t) / gain) for t, gain in zip(z, gains, strict=True)]
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda m: log_expected_improvement(m, 2.0, 1.0))))
    for dtype, rtol in [(np.float64, 1e-11), (np.float32, 1e-4)]:
        found = both((1 + 2 * GAPS).astype(dtype))
        np.testing.assert_allclose(found, [values, slopes], rtol=rtol)

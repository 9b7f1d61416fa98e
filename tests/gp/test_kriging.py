"""Log zinc in the Meuse's flood plain, against the kriging of gstat."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk


def river(x):
    return jnp.array([1, jnp.sqrt(x[2])])


CASES = {
    "ordinary": (
        (jk.Columns(jk.Spherical(897.0209, 0.59060780), [0, 1]), jk.Trend(), 0.05066243),
        ([4.7765547, 5.7072287, 7.4399911], [0.0854949, 0.1853319, 0.5002756], -102.634087),
    ),
    "universal": (
        (jk.Columns(jk.Matern12(340.3201, 0.17641559), [0, 1]), jk.Trend(river), 0.05712231),
        ([4.5019134, 5.7015615, 7.5271661], [0.0830383, 0.1281725, 0.2178288], -78.105807),
    ),
}


def krige(dataset, model, method):
    sites, grid = dataset("meuse"), dataset("meuse_grid")
    gp, data = jk.GP(*model, method), (sites[["x", "y", "dist"]], np.log(sites.zinc))
    posterior = jk.condition(gp, *data)
    prediction = jk.predict(posterior, grid[["x", "y", "dist"]], noisy=True)
    return prediction, jk.log_marginal_likelihood(gp, *data), posterior.trend


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_kriging_gives_the_reference_map_and_restricted_likelihood(dataset, case):
    model, (means, variances, evidence) = CASES[case]
    prediction, value, beta = krige(dataset, model, jk.Exact())
    for found, expected in [(prediction.mean, means), (prediction.variance, variances)]:
        assert_allclose(
            [f(np.asarray(found)) for f in (np.min, np.mean, np.max)], expected, atol=2e-7
        )
    assert value == pytest.approx(evidence, abs=1e-6)
    if case == "universal":
        assert_allclose(
            [beta.mean, beta.std], [[6.985991, -2.551849], [0.158362, 0.270228]], atol=1e-6
        )


@pytest.mark.release
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("neighbors", "tolerance"), [(154, 1e-9), (30, 1)])
def test_vecchia_gives_the_same_map(dataset, case, neighbors, tolerance):
    (found, value, beta), (expected, exact, exact_beta) = (
        krige(dataset, CASES[case][0], method)
        for method in (jk.Vecchia(neighbors, rank=0), jk.Exact())
    )
    assert np.std(found.mean - expected.mean) < 0.04 * tolerance
    assert_allclose(found.variance, expected.variance, rtol=0.1 * tolerance)
    assert_allclose(value, exact, atol=tolerance)
    assert_allclose([beta.mean, beta.std], [exact_beta.mean, exact_beta.std], atol=0.03 * tolerance)

"""A float32 fit is bounded, and predicts as float64 does or warns."""

import warnings

import jax
import numpy as np
import pytest

import jaxkern as jk

QUERIES = np.linspace(0.2, 9.8, 30)


def problem(seed):
    """Smooth, rough, nearly noise-free and offset data in turn."""
    rng, kind = np.random.default_rng(seed), seed % 4
    n = rng.integers(35, 64)
    x = np.linspace(0, 10, n) if seed % 8 < 4 else np.sort(rng.uniform(0, 10, n))
    smooth = [np.sin(rng.uniform(0.3, 2) * x), x**2 / 10, np.exp(x / 5), x][seed // 8 % 4]
    truth = np.cumsum(rng.normal(size=n)) / 3 if kind == 1 else smooth
    noise = 10 ** rng.uniform(*[(-2, -0.7), (-1.3, -0.5), (-6, -3), (-1.5, -0.7)][kind])
    offset = 10 ** rng.uniform(1, 3) * (kind == 3)
    kernel = jk.Matern32 if kind == 1 and seed % 3 else jk.RBF
    return kernel, x + offset, truth + offset + noise * rng.normal(size=n), QUERIES + offset


def predicted(kernel, x, y, queries):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        model = jk.fit(jk.GP(kernel(), jk.ConstantMean(), 0.1), x, y).model
        prediction = jk.predict(jk.condition(model, x, y), queries, noisy=True)
    return np.asarray(prediction.mean), np.asarray(prediction.variance) ** 0.5, bool(warned)


@pytest.mark.parametrize(
    "seeds",
    [[*range(16), 159], pytest.param(range(16, 200), marks=pytest.mark.release)],
    ids=["first", "rest"],
)
def test_a_float32_fit_is_bounded_and_predicts_as_float64_or_warns(seeds, evaluations):
    quiet = 0
    for seed in seeds:
        with jax.enable_x64(False):
            evaluations.clear()
            kernel, *data = problem(seed)
            mean, std, warned = predicted(kernel, *map(np.float32, data))
        assert len(evaluations) <= 2000, seed
        if not warned:
            expected, spread, _ = predicted(*problem(seed))
            # Seed 15 has a second optimum, 0.4 of a nat higher, that only float64 can reach.
            assert np.all(np.abs(mean - expected) < spread * (0.6 if seed == 15 else 0.5)), seed
            assert np.all(np.abs(np.log(std / spread)) < 0.25), seed
            quiet += 1
    assert quiet > 0.4 * len(seeds)


def test_a_fit_that_could_not_try_a_line_through_the_data_has_not_converged():
    days = np.float32(19723 + np.arange(60))
    with pytest.warns(jk.ConvergenceWarning, match="float64"):
        result = jk.fit(jk.GP(jk.Linear(), jk.ConstantMean()), 50 * days, 2 * days - 39446)
    assert not result.converged


@pytest.mark.slow
def test_a_sparse_fit_that_its_nugget_has_stopped_has_not_converged():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 4000).astype(np.float32)
    y = np.sin(x) + 0.02 * rng.standard_normal(4000, np.float32)
    gp = jk.GP(jk.RBF(), jk.ConstantMean(), inference=jk.Sparse(np.linspace(0, 10, 30)))
    with pytest.warns(jk.ConvergenceWarning, match="float64"):
        assert not jk.fit(gp, x, y, frozen="inference").converged

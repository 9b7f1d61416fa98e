import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkern as jk
from jaxkern.fitting import batches
from tests.problems import assert_trees_close

pytestmark = pytest.mark.filterwarnings("ignore::jaxkern.ConvergenceWarning")

rng = np.random.default_rng(0)
X, Z = np.sort(rng.uniform(0, 6, 2000)), np.linspace(0, 6, 10)
Y = np.sin(2 * X) + 0.3 * rng.standard_normal(2000)
SPARSE = jk.GP(jk.RBF(), inference=jk.Sparse(Z))


def latent(likelihood):
    return jk.LatentGP(jk.RBF(), likelihood, inference=jk.Variational(Z))


def in_batches(gp, X=X, y=Y, *, seed=0, steps=400, **options):
    optimizer, key = optax.adam(optax.cosine_decay_schedule(0.1, steps)), jax.random.key(seed)
    return jk.fit(gp, X, y, optimizer=optimizer, key=key, steps=steps, batch_size=200, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gp", "y"),
    [
        (SPARSE, Y),
        (latent(jk.Bernoulli()), Y > 0),
        pytest.param(latent(jk.StudentT()), Y + 9 * (Y > 1.5), marks=pytest.mark.release),
    ],
    ids=["Sparse", "Bernoulli", "StudentT"],
)
def test_batches_reach_the_bound_of_a_fit_on_all_rows(gp, y):
    best = jk.log_marginal_likelihood(jk.fit(gp, X, y, frozen="inference").model, X, y)
    result = in_batches(gp, X, y, frozen="inference")
    assert_allclose(jk.log_marginal_likelihood(result.model, X, y), best, atol=8)
    assert_allclose(-result.losses[-100:].mean(), best, atol=40)


@pytest.mark.release
def test_labels_that_each_say_little_do_not_shrink_the_kernel():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 3))
    y = rng.logistic(size=8000) < np.sin(1.5 * X).sum(axis=1)
    gp = jk.LatentGP(jk.RBF(1.5), jk.Bernoulli(), inference=jk.Variational(X[:40]))
    best = jk.log_marginal_likelihood(jk.fit(gp, X, y, frozen="inference").model, X, y)
    found = jk.log_marginal_likelihood(in_batches(gp, X, y, frozen="inference").model, X, y)
    assert_allclose(found, best, atol=8)


def test_the_same_key_gives_the_same_result():
    first, again, other = (in_batches(SPARSE, seed=seed, steps=20) for seed in (0, 0, 1))
    assert_array_equal(first.losses, again.losses)
    assert_array_equal(first.model.inference.inducing_points, again.model.inference.inducing_points)
    assert (first.losses != other.losses).all()


def test_a_memory_map_gives_the_result_of_an_array_and_is_checked(tmp_path, monkeypatch):
    expected = in_batches(SPARSE, steps=20)
    monkeypatch.setattr(batches, "_CHUNK", 512)
    mapped = np.memmap(tmp_path / "X", float, "w+", shape=X.shape)
    mapped[:] = X
    assert_trees_close(in_batches(SPARSE, mapped, steps=20), expected, 1e-10)
    mapped[600] = np.nan
    with pytest.raises(ValueError, match="counted from 512: X has nan at row 88"):
        in_batches(SPARSE, mapped)


@pytest.mark.slow
def test_jit_gives_the_result_of_the_host():
    found = jax.jit(lambda y: in_batches(SPARSE, X, y, steps=20).model)(Y)
    assert_trees_close(found, in_batches(SPARSE, steps=20).model, 1e-7)


@pytest.mark.slow
def test_gaps_outputs_and_bounds_hold_in_batches():
    where = rng.random((2000, 2)) < 0.6
    y = np.where(where, np.c_[Y, 2 * Y + 0.5 * rng.standard_normal(2000)], np.nan)
    gp, bounds = jk.MultiOutputGP(jk.RBF(), 2, inference=jk.Sparse(Z)), (0.3, 0.7)
    model = in_batches(gp, X, y, where=where, bounds={"kernel.lengthscale": bounds}).model
    assert_allclose(model.noise_variance, [0.09, 0.61], rtol=0.2)
    assert bounds[0] <= model.kernel.lengthscale <= bounds[1]


def test_an_optimizer_keeps_to_its_bounds():
    options = {"optimizer": optax.adam(0.1), "steps": 60, "bounds": {"noise_variance": (0.5, 2)}}
    assert 0.5 <= jk.fit(jk.GP(jk.RBF()), X[::50], Y[::50], **options).model.noise_variance < 0.55


@pytest.mark.parametrize(
    ("gp", "options", "message"),
    [
        (SPARSE, {"key": None}, "without a key"),
        (SPARSE, {"optimizer": None}, "without an optimizer"),
        (SPARSE, {"optimizer": optax.lbfgs()}, "only gradients"),
        (SPARSE, {"objective": jk.log_marginal_likelihood}, "takes no objective"),
        (jk.GP(jk.RBF()), {}, r"Sparse\(points\) or Variational"),
        (jk.GP(jk.RBF(), jk.Trend(), inference=jk.Sparse(Z)), {}, "Trend.*LinearMean"),
    ],
)
def test_what_batches_cannot_serve_is_refused(gp, options, message):
    options = {"optimizer": optax.adam(0.1), "key": jax.random.key(0)} | options
    with pytest.raises(ValueError, match=message):
        jk.fit(gp, X, Y, batch_size=100, **options)

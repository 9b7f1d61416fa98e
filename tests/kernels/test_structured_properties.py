"""What every kernel must do, for those on nodes, codes and text and the further families."""

import jax
import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import KernelPCA
from sklearn.svm import SVC

import jaxkern as jk

N = 40
ADJACENCY = nx.to_numpy_array(nx.karate_club_graph(), weight=None)


def nodes(rng):
    return rng.integers(0, 34, (N, 1))


def points(rng):
    return rng.normal(size=(N // 2, 5))[rng.integers(0, N // 2, N)]


CASES = {
    "diffusion": (jk.GraphDiffusion(ADJACENCY), nodes),
    "graph Matern": (jk.GraphMatern(ADJACENCY), nodes),
    "spectrum": (jk.Spectrum(2, normalized=True), lambda rng: rng.integers(-1, 3, (N, 9))),
    "categorical": (
        jk.Columns(jk.Categorical(3), [1]) * jk.Columns(jk.RBF(), [0]),
        lambda rng: np.c_[rng.normal(size=N), rng.integers(0, 3, N)],
    ),
    "mixture": (jk.SpectralMixture([0.1, 0.3], [1.0, 3.0]), lambda rng: points(rng)[:, :2]),
    "arc-cosine": (jk.ArcCosine(0) + jk.ArcCosine(2, variance=0.01), points),
    "Brownian": (jk.Brownian(), points),
}
each_kernel = pytest.mark.parametrize("kernel, draw", CASES.values(), ids=CASES)


@pytest.fixture(scope="module")
def mixed():
    """The sum of all the kernels, each on its own columns, with its Gram matrix and a draw."""
    rng = np.random.default_rng(0)
    tables = [draw(rng) for _, draw in CASES.values()]
    ends = np.cumsum([table.shape[1] for table in tables])
    parts = [
        (kernel, table, range(end - table.shape[1], end))
        for (kernel, _), table, end in zip(CASES.values(), tables, ends, strict=True)
    ]
    kernel = sum(jk.Columns(kernel, list(columns)) for kernel, _, columns in parts)
    K = sum(np.asarray(jk.gram(kernel, table)) for kernel, table, _ in parts)
    y = np.linalg.cholesky(K + 0.1 * np.eye(N)) @ rng.normal(size=N)
    return kernel, np.hstack(tables), K, y


@each_kernel
@given(seed=st.integers(0, 10**6), factor=st.floats(0.1, 10))
def test_gram_is_symmetric_and_positive_semi_definite(kernel, draw, seed, factor):
    kernel = jax.tree.map(lambda leaf: factor * leaf, kernel)
    K = np.asarray(jk.gram(kernel, draw(np.random.default_rng(seed))))
    np.testing.assert_allclose(K, K.T, atol=1e-13 * K.max())
    assert np.linalg.eigvalsh(K)[0] > -1e-12 * K.max()


@pytest.mark.slow
def test_pairs_diagonals_and_float32_agree_with_gram(mixed):
    kernel, X, K, _ = mixed

    @jax.jit
    def forms(X):
        pairs = jax.vmap(lambda x: jax.vmap(lambda z: kernel(x, z))(X))(X)
        return pairs, jk.gram_diagonal(kernel, X), jk.gram(kernel, X.astype(np.float32))

    pairs, diagonal, single = forms(X)
    np.testing.assert_allclose(pairs, K, atol=1e-12)
    np.testing.assert_allclose(diagonal, np.diag(K), atol=1e-12)
    np.testing.assert_allclose(single, K, atol=1e-4)
    assert single.dtype == np.float32


@pytest.mark.slow
def test_fit_reaches_a_maximum_of_the_likelihood(mixed):
    kernel, X, _, y = mixed
    truth = jk.GP(kernel, noise_variance=0.1)

    def likelihood(gp):
        C = np.asarray(jk.gram(gp.kernel, X)) + float(gp.noise_variance) * np.eye(N)
        return -0.5 * (y @ np.linalg.solve(C, y) + np.linalg.slogdet(2 * np.pi * C)[1])

    result = jk.fit(truth, X, y)
    best = likelihood(result.model)
    np.testing.assert_allclose(-result.losses[-1], best)
    assert best > likelihood(truth)
    leaves, structure = jax.tree.flatten(result.model)
    for i in (i for i, leaf in enumerate(leaves) if len(np.ravel(leaf)) < len(ADJACENCY)):
        for step in (0.99, 1.01):
            moved = structure.unflatten([*leaves[:i], step * leaves[i], *leaves[i + 1 :]])
            assert likelihood(moved) < best + 1e-3


@pytest.mark.slow
def test_the_estimators_agree_with_those_on_a_precomputed_matrix(mixed):
    kernel, X, K, y = mixed
    ridge = K @ np.linalg.solve(K + 0.1 * np.eye(N), y)
    labels = y > np.median(y)
    margins = SVC(kernel="precomputed", tol=1e-9).fit(K, labels).decision_function(K)
    scores = KernelPCA(2, kernel="precomputed", eigen_solver="dense").fit_transform(K)
    for f, expected in [
        (jk.condition(jk.GP(kernel, noise_variance=0.1), X, y).mean_function, ridge),
        (jk.kernel_ridge(kernel, X, y, 0.1), ridge),
        (jk.svm(kernel, X, labels).value, margins),
        (jk.kernel_pca(kernel, X, 2), scores),
    ]:
        np.testing.assert_allclose(K @ f.coefficients + f.mean(X[0]), expected, atol=1e-4)
    np.testing.assert_allclose(jk.evaluate(f, X), scores, atol=1e-8)


def test_integer_inputs_stay_integers_through_an_estimator():
    kernel, X = jk.GraphMatern(ADJACENCY, 3.0), np.array([0, 33])
    f = jk.svm(kernel, X, [0, 1], C=100.0).value
    clubs = [club == "Officer" for _, club in nx.karate_club_graph().nodes(data="club")]
    assert f.centers.dtype == int
    assert np.sum((jk.evaluate(f, np.arange(34.0)) > 0) != np.array(clubs)) <= 2

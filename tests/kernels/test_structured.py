"""The kernels on nodes, codes and text, and the further families, against their definitions."""

from collections import Counter

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import quad

import jaxkern as jk
from jaxkern.core.parameters import Scales

CLUB = nx.karate_club_graph()
ADJACENCY = nx.to_numpy_array(CLUB)
NODES = np.arange(34)


@pytest.mark.parametrize("normalized", [False, True])
def test_graph_kernels_are_matrix_functions_of_the_laplacian(normalized):
    L = (nx.normalized_laplacian_matrix if normalized else nx.laplacian_matrix)(CLUB).toarray()
    heat = scipy.linalg.expm(-(0.7**2) / 2 * L)
    power = scipy.linalg.fractional_matrix_power(np.eye(34) + 0.7**2 * L / 5, -2.5)
    for kernel, K in [
        (jk.GraphDiffusion(ADJACENCY, 0.7, 3.0, normalized=normalized), heat),
        (jk.GraphMatern(nx.adjacency_matrix(CLUB), 0.7, 3.0, 2.5, normalized=normalized), power),
    ]:
        np.testing.assert_allclose(jk.gram(kernel, NODES), 3 * 34 * K / np.trace(K), atol=1e-11)


def test_parts_of_a_graph_that_are_not_connected_are_independent():
    kernel = jk.GraphDiffusion([[0, 1, 0], [1, 0, 0], [0, 0, 0]], 1e9, normalized=True)
    expected = 0.75 * np.array([[1, 1, 0], [1, 1, 0], [0, 0, 2]])
    np.testing.assert_allclose(jk.gram(kernel, [0, 1, 2]), expected, atol=1e-12)


def test_the_graph_itself_gets_no_gradient():
    gradient = jax.jit(jax.grad(lambda k: k(0, 5)))(jk.GraphMatern(ADJACENCY))
    assert [bool(leaf.any()) for leaf in jax.tree.leaves(gradient)] == [False] * 3 + [True] * 3


@pytest.mark.parametrize("k", [1, 3])
@given(st.lists(st.text("ab\0é🙂", max_size=12), min_size=5, max_size=5))
def test_spectrum_counts_shared_substrings(k, strings):
    counts = [Counter(s[i : i + k] for i in range(len(s) - k + 1)) for s in strings]
    expected = np.array([[sum(a[s] * b[s] for s in a) for b in counts] for a in counts])
    X = jk.encode_strings(strings, length=12)
    np.testing.assert_array_equal(jk.gram(jk.Spectrum(k), X, X[:2]), expected[:, :2])
    norms = np.sqrt(np.maximum(np.diag(expected), 1))
    cosines = jk.gram(jk.Spectrum(k, normalized=True), X)
    np.testing.assert_allclose(cosines, expected / np.outer(norms, norms))


def test_spectrum_of_banana():
    X = jk.encode_strings(pd.Series(["banana", "bandana"]))
    assert jk.gram(jk.Spectrum(2), X).tolist() == [[9, 7], [7, 8]]
    assert jk.Spectrum(8)(X[0], X[1]) == 0


def test_categorical_depends_only_on_which_codes_differ():
    X = np.array([[0, 0], [0, 1], [2, 0], [1, 1]])
    expected = 3 * np.exp(-((X[:, None] != X) @ [2.0, 0.5]))
    for codes in (X, X.astype(float), X.astype(np.uint8), pd.DataFrame(X), [2, 1] - X):
        np.testing.assert_allclose(
            jk.gram(jk.Categorical([3, 2], [0.5, 2.0], 3.0), codes), expected
        )


@pytest.mark.parametrize("order", [0, 1, 2])
def test_arc_cosine_is_the_covariance_of_hidden_units(order):
    x, z = np.array([0.7, 2**0.5]), np.array([-1.9, 2**0.5])

    def along(angle):
        a, b = np.array([x, z]) @ [np.cos(angle), np.sin(angle)]
        return (a * b) ** order * (a > 0) * (b > 0)

    kinks = [np.arctan2(*(sign * v * [-1, 1])) for v in (x, z) for sign in (1, -1)]
    # In polar coordinates w's squared radius is χ² with moments 1, 2 and 8.
    expected = (1, 2, 8)[order] * quad(along, -np.pi, np.pi, points=kinks)[0] / np.pi
    np.testing.assert_allclose(jk.gram(jk.ArcCosine(order, 2.0), [0.7], [-1.9]), expected)


def test_arc_cosine_has_its_curvature_where_the_points_meet():
    # ∂²k/∂x∂z at x = z is 2·E[wwᵀ·[w·x̃ > 0]] = I for ReLU units.
    x = jnp.array([0.3, -1.2])
    curvature = jax.jit(jax.jacfwd(jax.grad(jk.ArcCosine(1)), 1))(x, x)
    np.testing.assert_allclose(curvature, np.eye(2), atol=1e-12)


def test_arc_cosine_without_an_offset_is_finite_at_the_origin_and_at_opposite_points():
    total = jax.jit(jax.value_and_grad(lambda X: jk.gram(jk.ArcCosine(1, 0), X).sum()))
    value, gradient = total(np.array([0.0, 2.0, -1.0]))
    np.testing.assert_allclose(value, 5.0)
    assert np.isfinite(gradient).all()


def test_brownian_is_the_earlier_time():
    t = np.array([0.0, 1e-9, 2.0, 1e12])
    K = jk.gram(jk.Brownian(3.0), np.concatenate([t, -t]))
    np.testing.assert_allclose(K, np.kron(np.eye(2), 3 * np.minimum.outer(t, t)))
    np.testing.assert_allclose(jk.Brownian()([3.0, 0.0], [0.0, 4.0]), 1.0)


def test_spectral_mixture_is_its_formula_at_any_offset():
    X = np.random.default_rng(0).integers(0, 40, (8, 2)) / 8
    tau = (X[:, None] - X)[:, :, None]
    frequency, lengthscale = np.array([[0.3, 1.1], [2.0, 0.1]]), np.array([1.0, 3.0])
    factors = np.exp(-0.5 * (tau / lengthscale[:, None]) ** 2) * np.cos(2 * np.pi * frequency * tau)
    K = jk.gram(jk.SpectralMixture(frequency, lengthscale, [2.0, 0.5]), X + 1.7e9)
    np.testing.assert_allclose(K, factors.prod(axis=-1) @ [2.0, 0.5], atol=1e-13)


@pytest.mark.slow
def test_fit_finds_a_mixtures_frequencies_in_any_units_and_extrapolates():
    rng = np.random.default_rng(0)
    t, later = rng.uniform(0, 10, 80), np.linspace(10, 15, 20)

    def signal(t):
        return np.sin(2 * np.pi * 0.45 * t) + 0.5 * np.cos(2 * np.pi * 1.7 * t)

    y = signal(t) + 0.1 * rng.normal(size=80)
    for unit in (1.0, 1e5):
        gp = jk.fit(jk.GP(jk.SpectralMixture(np.ones(2))), t * unit, y / unit).model
        np.testing.assert_allclose(np.sort(gp.kernel.frequency) * unit, [0.45, 1.7], rtol=0.02)
        forecast = jk.predict(jk.condition(gp, t * unit, y / unit), later * unit).mean
        np.testing.assert_allclose(forecast * unit, signal(later), atol=0.2)


@pytest.mark.parametrize("kernel", [jk.GraphDiffusion(ADJACENCY), jk.Categorical(34)])
@pytest.mark.parametrize("bad", [34, -1, 1.5])
def test_a_bad_code_is_refused_by_name_or_is_nan_when_traced(kernel, bad):
    with pytest.raises(ValueError, match=f"X has {bad} at row 1.* from 0 to 33"):
        jk.gram(kernel, [0, bad])
    with pytest.raises(ValueError, match=rf"Z\[:, \[1\]\] has {bad}"):
        jk.gram(jk.Columns(kernel, [1]) + jk.RBF(), [[0.5, 0]], [[0.5, bad]])
    K = jax.jit(jk.gram)(kernel, np.array([0, bad]))
    assert np.isnan(K).tolist() == [[False, True], [True, True]]


def test_a_bad_traced_token_is_nan():
    K = jax.jit(jk.gram)(jk.Spectrum(1), np.array([[1, -1], [1, -2]]))
    assert np.isnan(K).tolist() == [[False, True], [True, True]]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: jk.GraphDiffusion(np.ones((2, 3))), r"adjacency has shape \(2, 3\)"),
        (lambda: jk.GraphDiffusion([[0, 1], [0, 0]]), "row 0, column 1, but must be symmetric"),
        (lambda: jk.GraphDiffusion([[0, -1], [-1, 0]]), "adjacency has -1"),
        (lambda: jk.GraphDiffusion([[np.nan]]), "adjacency has nan"),
        (lambda: jk.GraphDiffusion(CLUB), "to_numpy_array"),
        (lambda: jk.GraphDiffusion(scipy.sparse.eye_array(10**6)), "smaller"),
        (lambda: jax.jit(jk.GraphDiffusion)(ADJACENCY), "adjacency is traced"),
        (lambda: jk.GraphMatern(ADJACENCY, nu=-1), "nu has -1"),
        (lambda: jk.gram(jk.GraphMatern(ADJACENCY), [[0, 1]]), "one column of node numbers"),
        (lambda: jk.Categorical(2.5), "n_categories is 2.5"),
        (lambda: jk.Categorical(["a", "b"]), "n_categories is 'a'"),
        (lambda: jk.gram(jk.Categorical([2, 2]), [0, 1]), "one count for each column"),
        (lambda: jk.gram(jk.Spectrum(), ["some", "text"]), "encode_strings"),
        (lambda: jk.gram(jk.Spectrum(), [[0, -2]]), "X has -2"),
        (lambda: jk.Spectrum(0), "k is 0"),
        (lambda: jk.encode_strings("text"), "must be a list"),
        (lambda: jk.encode_strings([]), "at least one"),
        (lambda: jk.encode_strings(pd.DataFrame({"text": ["a"]})), "one column"),
        (lambda: jk.encode_strings(["a", np.nan]), "nan at row 1"),
        (lambda: jk.encode_strings(["a", "abc"], length=2), "3 characters at row 1"),
        (lambda: jk.ArcCosine(3), "order is 3"),
        (lambda: jk.SpectralMixture([1.0, 2.0], [1.0] * 3), r"lengthscale has shape \(3,\)"),
        (lambda: jk.SpectralMixture([0.0]), "frequency has 0.0"),
        (lambda: jk.gram(jk.SpectralMixture(np.ones((2, 3))), [0.0]), "frequency has shape"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_new_formula_may_build_on_that_of_a_kernel_which_has_only_a_block():
    class Doubled(jk.Categorical):
        def __call__(self, x, z):
            return 2 * super().__call__(x, z)

    assert_allclose(jk.gram(Doubled(2), [0, 1]), 2 * np.exp(np.eye(2) - 1))


def test_a_users_kernel_needs_a_formula():
    class Bare(jk.Kernel):
        def _block(self, F, G):
            return F @ G.T

    with pytest.raises(TypeError, match="Bare must define __call__"):
        Bare()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["host", "traced"])
def test_a_mixture_starts_at_each_cycle_in_turn_beside_a_constant_column(transform):
    t = np.random.default_rng(0).uniform(0, 50, 200)
    y = 2 * np.sin(2 * np.pi * 0.3 * t) + np.cos(2 * np.pi * 0.8 * t)
    scales = Scales(np.c_[t, 0 * t], y[:, None], 1.0, y.var(), 0.1)
    with np.errstate(all="ignore"):
        start = transform(lambda k, scales: k._start(scales))(jk.SpectralMixture([1, 1]), scales)
    assert_allclose(start.frequency, [0.3, 0.8], atol=0.25 / 50)
    assert_allclose(start.variance, [2, 0.5], rtol=0.2)

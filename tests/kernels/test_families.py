import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import kernels as sk

import jaxkern as jk
from tests.problems import Cauchy, assert_trees_close, cloud, plain_gram

X, _ = cloud(40, 5)
Z = X[:7] + np.arange(7)[:, None] / 10  # the first row is one of X's
SCALES = [0.7, 1.0, 2.0, 3.0, 1.5]
RBF = sk.RBF(2.0)


def periodic(X, Z):
    return 2 * np.exp(-2 * np.sum(np.sin(np.pi * (X[:, None] - Z) / 3) ** 2, axis=-1) / 1.5**2)


def cosine(params, x, z):
    return jnp.cos(params["rate"] * jnp.sum(x - z))


CASES = {
    "RBF": (jk.RBF(SCALES, 2), 2 * sk.RBF(SCALES)),
    "Matern12": (jk.Matern12(SCALES, 2), 2 * sk.Matern(SCALES, nu=0.5)),
    "Matern32": (jk.Matern32(2), sk.Matern(2, nu=1.5)),
    "Matern52": (jk.Matern52(SCALES, 2), 2 * sk.Matern(SCALES, nu=2.5)),
    "RationalQuadratic": (jk.RationalQuadratic(2, 3, 0.7), 3 * sk.RationalQuadratic(2, 0.7)),
    "Periodic": (jk.Periodic(1.5, 2, 3), periodic),
    "Linear": (jk.Linear(2), 2 * sk.DotProduct(0)),
    "Constant": (jk.Constant(2), sk.ConstantKernel(2)),
    "Polynomial": (jk.Polynomial(3, 4, 0.01), 0.01 * sk.DotProduct(2) ** 3),
    "algebra": (
        np.float64(3) * jk.RBF(2) ** 2 * jk.Linear() + jk.Exponentiated(jk.RBF(2)),
        lambda X, Z: 3 * RBF(X, Z) ** 2 * (X @ Z.T) + np.exp(RBF(X, Z)),
    ),
    "Columns": (jk.Columns(jk.RBF(2), [3, 0]), lambda X, Z: RBF(X[:, [3, 0]], Z[:, [3, 0]])),
    "Warped": (jk.Warped(jk.RBF(2), jnp.tanh), lambda X, Z: RBF(np.tanh(X), np.tanh(Z))),
    "FunctionKernel": (
        jk.FunctionKernel(cosine, {"rate": 2}),
        lambda X, Z: np.cos(2 * (X.sum(axis=1)[:, None] - Z.sum(axis=1))),
    ),
    "subclass": (Cauchy(2, 3), 3 * sk.RationalQuadratic(2**0.5, 1)),
}
each_kernel = pytest.mark.parametrize("name", CASES)


@each_kernel
def test_every_route_gives_the_reference_values(name):
    kernel, reference = CASES[name]

    @jax.jit
    def routes(k, X, Z):
        return jk.gram(k, X, Z), plain_gram(k, X, Z), jk.gram_diagonal(k, X), k(X[1], Z[2])

    K = reference(X, Z)
    assert_trees_close(routes(kernel, X, Z), (K, K, np.diag(reference(X, X)), K[1, 2]), 1e-12)


@each_kernel
def test_fast_gradients_equal_plain_ones_for_every_hyperparameter(name):
    weights = np.random.default_rng(1).normal(size=(40, 7))

    def gradient(gram):
        return jax.grad(lambda *a: jnp.sum(weights * gram(*a)), (0, 1, 2))(CASES[name][0], X, Z)

    fast, plain = jax.jit(lambda: (gradient(jk.gram), gradient(plain_gram)))()
    assert_trees_close(fast, plain)
    assert all(np.all(leaf != 0) for leaf in jax.tree.leaves(fast[0]))


@pytest.mark.parametrize("d", [2, 5])
@given(seed=st.integers(0, 10**6), spread=st.floats(0.01, 10))
def test_kernels_are_positive_semidefinite(d, seed, spread):
    points = spread * np.random.default_rng(seed).normal(size=(40, d))
    kernels = [
        jax.tree.map(lambda leaf: leaf[:d] if leaf.ndim else leaf, kernel)
        for name, (kernel, _) in CASES.items()
        if name != "Columns" or d == 5
    ]
    for K in _grams(kernels, points):
        eigenvalues = np.linalg.eigvalsh(K)
        assert eigenvalues[0] >= -1e-12 * eigenvalues[-1]


@jax.jit
def _grams(kernels, X):
    return [jk.gram(kernel, X) for kernel in kernels]


@pytest.mark.parametrize(
    ("kernel", "curvature"), [(jk.Matern52(), 5 / 3), (jk.Matern32(), 3), (jk.RBF(), 1)]
)
def test_curvature_is_exact_where_the_points_coincide(kernel, curvature):
    x = jnp.array([0.3, -1.0, 2.0])
    for k in (kernel, lambda x, z: jk.gram(kernel, x[None], z[None])[0, 0]):
        mixed = jax.jit(jax.jacfwd(jax.grad(k), 1))(x, x)
        np.testing.assert_allclose(mixed, curvature * np.eye(3), atol=1e-14)


@pytest.mark.parametrize(
    ("kernel", "dtype", "tolerance"),
    [(jk.Matern12(np.ones(3)), "float64", 1e-10), (jk.RBF([1e-3, 1, 1]), "float32", 1e-3)],
)
def test_gradients_survive_pairs_far_closer_than_the_spread(kernel, dtype, tolerance):
    points = X[:, :3] * [10, 1, 1]
    points = np.vstack([points, points + (1e-3 if dtype == "float32" else 1e-14)]).astype(dtype)
    fast = jax.jit(jax.grad(lambda k: jk.gram(k, points).sum()))(kernel)
    exact = points.astype(float)
    plain = jax.jit(jax.grad(lambda k: plain_gram(k, exact, exact).sum()))(kernel)
    assert_trees_close(fast, plain, tolerance)


def test_sums_and_products_are_flat():
    a, b, c = jk.RBF(), jk.Linear(), jk.Constant()
    assert [type(k) for k in (a + (b + c)).kernels] == [jk.RBF, jk.Linear, jk.Constant]
    assert len(sum([a, b, c]).kernels) == len((a * b * c).kernels) == 3
    assert (2 * a).variance == (a * 2).variance == (jnp.asarray(2.0) * a).variance == 2


def test_a_subclass_with_its_own_formula_loses_the_fast_path():
    class Doubled(jk.RBF):
        def __call__(self, x, z):
            return 2 * super().__call__(x, z)

    np.testing.assert_allclose(jk.gram(Doubled(2), X), 2 * RBF(X))
    np.testing.assert_allclose(jk.gram_diagonal(Doubled(2), X), 2)


def test_a_network_is_a_pytree_of_arrays_under_plain_jit_and_grad():
    network = eqx.nn.MLP(5, 2, 4, 1, activation=jnp.tanh, key=jax.random.key(0))
    kernel = jk.Warped(jk.RBF(2), network)
    value, gradient = jax.jit(jax.value_and_grad(lambda k: jk.gram(k, X).sum()))(kernel)
    np.testing.assert_allclose(value, RBF(jax.vmap(network)(X)).sum())
    assert np.all(gradient.feature_map.layers[0].weight != 0)


def test_a_feature_map_may_close_over_what_is_differentiated():
    def closure(s):
        return jk.gram(jk.Warped(jk.RBF(), lambda x: x / s), X).sum()

    expected = jax.jit(jax.grad(lambda s: jk.gram(jk.RBF(s), X).sum()))(2.0)
    np.testing.assert_allclose(jax.jit(jax.grad(closure))(2.0), expected)


def test_a_scalar_is_a_point_and_a_batch_is_not():
    assert jk.RBF()(0, 1) == pytest.approx(np.exp(-0.5))
    assert Cauchy(1, 1)(0.0, 1.0) == 0.5
    for kernel in (jk.RBF(), Cauchy(1, 1)):
        with pytest.raises(ValueError, match=r"\(40, 5\).*gram"):
            kernel(X, X)


def test_the_tiled_product_and_its_gradient_equal_the_dense_ones():
    (A, _), (B, _), (V, _) = cloud(601, 3), cloud(1031, 3, 1), cloud(1031, 2, 2)

    def run(product):
        loss = jax.value_and_grad(lambda *a: jnp.sum(jnp.sin(product(*a))), (0, 1, 2, 3))
        return jax.jit(loss)(jk.Matern32([1, 2, 3]), A, B, V)

    assert_trees_close(run(jk.gram_matvec), run(lambda k, A, B, V: plain_gram(k, A, B) @ V))


def test_the_tiled_product_needs_linear_memory_under_grad():
    rows = jax.ShapeDtypeStruct((100_000, 3), float)
    gradient = jax.jit(jax.grad(lambda k, X: jk.gram_matvec(k, X, X, X).sum(), (0, 1)))
    assert gradient.lower(Cauchy(1, 1), rows).compile().memory_analysis().temp_size_in_bytes < 1e8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.RBF(variance=-1), "RBF's variance has -1.*positive"),
        (lambda: jk.RBF([1, 0]), "lengthscale has 0 at row 1"),
        (lambda: jk.RBF(np.nan), "lengthscale has nan"),
        (lambda: jk.RBF(variance=[1, 2]), r"variance has shape \(2,\)"),
        (lambda: -1 * jk.RBF(), "variance has -1"),
        (lambda: jk.RBF() + 1, r"Constant\(c\)"),
        (lambda: jk.RBF() ** 0.5, "exponent is 0.5"),
        (lambda: jk.Polynomial(2, -1), "offset has -1"),
        (lambda: jk.Warped(jk.RBF(), 3), "feature_map"),
        (lambda: jk.Columns(jk.RBF(), [0.5]), "column numbers"),
        (lambda: jk.gram(jk.Columns(jk.RBF(), [5]), X), r"\(5,\).*\(40, 5\)"),
        (lambda: jk.gram(jk.RBF([1, 2, 3]), X[:, 0]), r"\(3,\).*\(1,\)"),
        (lambda: jk.gram(jk.RBF(), X, X[:, :2]), r"\(40, 2\).*\(40, 5\)"),
        (lambda: jk.gram(jk.RBF, X), "must be a kernel"),
        (lambda: jk.gram(jk.FunctionKernel(lambda _, x, z: x * z, ()), X), "scalar"),
        (lambda: jk.gram(jk.RBF(), np.zeros(10**6)), "8,000 GB"),
        (lambda: jk.gram_matvec(jk.RBF(), X, Z, X), r"\(40, 5\).*\(7, 5\)"),
    ],
)
def test_bad_kernels_are_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import jaxkern as jk

RNG = np.random.default_rng(0)
X = np.linspace(0, 1, 30)
Y = np.sin(6 * X) + 0.05 * RNG.standard_normal(30)
KERNEL, INTERCEPT = jk.RBF(0.3), jk.ConstantMean()


def misfit(f, y):
    return jk.evaluate(f, X) - y


@pytest.mark.parametrize("y", [Y, 1e-7 * Y, 1e6 + Y, np.full(30, 1000.0), 0 * Y])
def test_squared_loss_and_least_squares_equal_kernel_ridge(y):
    expected = jk.evaluate(jk.kernel_ridge(KERNEL, X, y, 0.01, mean=INTERCEPT), X)
    risk = jk.erm(KERNEL, X, y, optax.squared_error, 0.02, mean=INTERCEPT)
    squares = jk.least_squares(jk.KernelFunction(KERNEL, X, mean=INTERCEPT), misfit, 0.02, args=y)
    for solution in (risk, squares):
        assert solution.converged and solution.steps <= 3
        assert_allclose(jk.evaluate(solution.value, X), expected, 1e-13, 1e-8 * np.ptp(y))


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
def test_cross_entropy_with_a_linear_kernel_is_logistic_regression(classes):
    x = RNG.standard_normal((40, 2))
    labels = np.digitize(x[:, 0] + RNG.standard_normal(40), [0, 1][: classes - 1])
    peer = LogisticRegression(tol=1e-12, solver="newton-cg").fit(x, labels)
    kernel = jk.Linear(0.5)  # with a penalty of 0.5, that is scikit-learn's default of ‖w‖²/2
    if classes == 2:
        f = jk.erm(kernel, x, labels, optax.sigmoid_binary_cross_entropy, 0.5, mean=INTERCEPT)
        assert_allclose(jk.evaluate(f.value, x), peer.decision_function(x), atol=1e-6)
    else:
        mean, y = jk.ConstantMean(np.zeros(3)), np.eye(3)[labels]
        f = jk.erm(kernel, x, y, optax.softmax_cross_entropy, 0.5, mean=mean)
        assert_allclose(jax.nn.softmax(jk.evaluate(f.value, x)), peer.predict_proba(x), atol=1e-6)


def cauchy(value, target):
    return jnp.log1p((value - target) ** 2)


def poisson(value, target):
    return jnp.exp(value) - target * value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "y"),
    [(optax.huber_loss, 5000 + 50 * Y), (cauchy, Y + 20 * (X > 0.93)), (poisson, 1e4 * (2 + Y))],
)
def test_hard_losses_end_at_a_stationary_point(loss, y):
    f = jk.erm(KERNEL, X, y, loss, 0.01, mean=INTERCEPT).value
    slopes = np.asarray(jax.vmap(jax.grad(loss))(jk.evaluate(f, X), y))
    assert_allclose(slopes, -0.01 * f.coefficients, atol=1e-6 * abs(slopes).max())
    assert abs(slopes.mean()) < 1e-6 * abs(slopes).max()


def differences(f, point, h=1e-5):
    return [(f(point + h * e) - f(point - h * e)) / (2 * h) for e in np.eye(len(point))]


def test_risk_gradients_match_differences_of_full_solves():
    @jax.jit
    @jax.value_and_grad
    def predict(p):
        loss = lambda value, target: cauchy(p[2] * value, target)  # noqa: E731
        return jk.erm(jk.RBF(p[0]), X, 3 * Y, loss, p[1], mean=INTERCEPT).value(0.45)

    point = np.array([0.3, 0.1, 1.5])
    assert_allclose(predict(point)[1], differences(lambda p: predict(p)[0], point), rtol=1e-5)


def logistic_growth(f, rate):
    return f(0.0) - 0.1, jax.vmap(lambda t: jax.grad(f)(t) - rate * f(t) * (1 - f(t)))(X)


@pytest.mark.slow
def test_least_squares_solves_a_nonlinear_equation_with_exact_gradients():
    @jax.jit
    @jax.value_and_grad
    def end(p):
        f = jk.KernelFunction(jk.RBF(p[0]), X)
        return jk.least_squares(f, logistic_growth, jnp.exp(p[1]), args=p[2]).value(1.0)

    assert_allclose(end(np.array([0.3, -25, 4]))[0], 1 / (1 + 9 * np.exp(-4)), atol=1e-5)
    point = np.array([0.3, -4, 4])
    assert_allclose(end(point)[1], differences(lambda p: end(p)[0], point, 1e-3), rtol=1e-4)


def test_least_squares_finds_free_numbers_from_afar():
    def valley(u, _):
        return 1 - u[0], 10 * (u[1] - u[0] ** 2), jnp.log(u[2]) + 5

    assert_allclose(jk.least_squares((-1.2, 1, 10), valley, 0).value, [1, 1, np.exp(-5)])
    with pytest.raises(jk.ConvergenceError, match="non-finite"):
        jk.least_squares((-1.2, 1, -10), valley, 0)
    with pytest.raises(jk.ConvergenceError, match="out of steps"):
        jk.least_squares((-1.2, 1, 10), valley, 0, max_steps=1)


def test_a_loss_with_a_corner_is_not_reported_as_solved():
    solution = jk.erm(KERNEL, X, Y, lambda value, target: abs(value - target), 0.01, throw=False)
    assert not solution.converged and solution.residual > 1e-6


def test_float32_works():
    x, y = X.astype(np.float32), Y.astype(np.float32)
    expected = jk.evaluate(jk.kernel_ridge(KERNEL, X, Y, 0.05), X)
    risk = jk.erm(KERNEL, x, y, optax.squared_error, 0.1)
    squares = jk.least_squares(jk.KernelFunction(KERNEL, x), misfit, 0.1, args=y)
    for solution in (risk, squares):
        assert solution.value.coefficients.dtype == np.float32
        assert_allclose(jk.evaluate(solution.value, x), expected, atol=1e-3)


def test_bad_input_is_refused_by_name():
    with pytest.raises(ValueError, match="penalty has 0"):
        jk.erm(KERNEL, X, Y, cauchy, 0)
    with pytest.raises(ValueError, match="loss is 'huber'"):
        jk.erm(KERNEL, X, Y, "huber", 1)

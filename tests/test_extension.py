"""The hooks: a user's part can do what a built-in one can, and inherits no wrong shortcut."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad

import jaxkern as jk
from tests.problems import assert_trees_close, plain_gram, sine

x, y = sine()
KEY = jax.random.key(0)


class Renamed(jk.Matern32):
    pass


class Doubled(jk.Matern32):
    def __call__(self, x, z):
        return 2 * super().__call__(x, z)


def test_an_empty_subclass_can_do_all_that_its_parent_can():
    def results(kernel):
        gp = jk.GP(kernel, inference=jk.StateSpace())
        draws = jk.sample_functions(KEY, gp, 2, num_features=8).evaluate(x)
        return (
            jk.log_marginal_likelihood(gp, x, y),
            draws,
            jk.KernelFunction(kernel, x, y).integral(0, 1),
        )

    assert_trees_close(results(Renamed(0.3)), results(jk.Matern32(0.3)), 0)


def test_a_new_formula_loses_its_parents_closed_forms():
    with pytest.raises(ValueError, match="holds a Doubled, but StateSpace"):
        jk.log_marginal_likelihood(jk.GP(Doubled(), inference=jk.StateSpace()), x, y)
    with pytest.raises(ValueError, match="holds a Doubled where a known spectrum"):
        jk.sample_functions(KEY, jk.GP(Doubled()), 1)
    expected = quad(lambda t: 2 * (1 + 3**0.5 * t) * np.exp(-(3**0.5) * t), 0, 1)[0]
    assert_allclose(jk.KernelFunction(Doubled(), [0.0], [1.0]).integral(0, 1), expected)


@pytest.mark.parametrize("parent", [jk.RBF, jk.Linear])
def test_features_without_a_block_leave_the_gram_matrix_equal_to_the_formula(parent):
    class Stretched(parent):
        def _features(self, X):
            return 2 * X

    X = x[:, None]
    assert_allclose(jk.gram(Stretched(), X), plain_gram(Stretched(), X, X))


def test_smoothness_counts_derivatives_through_the_algebra():
    class Once(jk.Kernel):
        def __call__(self, x, z):
            return jk.Matern32()(x, z)

        def _smoothness(self):
            return 1

    kernels = [
        jk.RBF(),
        jk.Matern12(),
        jk.Columns(jk.Matern52() * jk.RBF(), 0),
        2 * Once(),
        Doubled(),
    ]
    assert [kernel._smoothness for kernel in kernels] == [None, 0, 2, 1, None]


def test_a_users_start_is_where_a_fit_begins():
    class Started(jk.RBF):
        def _start(self, scales):
            return eqx.tree_at(lambda k: k.lengthscale, self, self.lengthscale.at[0].set(0.25))

    def near_a_quarter(kernel, X, y):  # flat, but for a narrow peak
        return jnp.exp(-1e4 * (kernel.lengthscale[0] - 0.251) ** 2)

    found = jk.fit(Started([9.0]), x, y, objective=near_a_quarter).model
    assert_allclose(found.lengthscale, 0.251, rtol=1e-4)


class EveryOther(jk.Inference):
    rows: jax.Array | None = None

    def _prepare(self, kernel, X):
        PREPARED.append(len(X))
        return EveryOther(np.arange(0, len(X), 2))

    def _chosen(self, data):
        return [array[::2] if self.rows is None else array[self.rows] for array in data]

    def _evidence(self, kernel, *data):
        assert self.rows is not None
        return jk.Exact()._evidence(kernel, *self._chosen(data))

    def _condition(self, kernel, *data):
        return jk.Exact()._condition(kernel, *self._chosen(data))


PREPARED = []


def test_fit_prepares_a_method_once_and_gives_back_the_one_that_it_got():
    PREPARED.clear()
    model = jk.fit(jk.GP(jk.RBF(), inference=EveryOther()), x, y).model
    assert PREPARED == [40] and model.inference.rows is None
    assert_trees_close(model, jk.fit(jk.GP(jk.RBF()), x[::2], y[::2]).model, 1e-3)


def test_update_asks_the_method():
    class Counting(jk.Exact):
        def _update(self, state, *problem):
            state = super()._update(state, *problem)
            return eqx.tree_at(lambda s: s.coefficients, state, 0 * state.coefficients)

    updated = jk.update(jk.condition(jk.GP(jk.RBF(), inference=Counting()), x, y), [2.0], [1.0])
    assert not updated.mean_function.coefficients.any()
    with pytest.raises(ValueError, match="EveryOther has no _update"):
        jk.update(jk.condition(jk.GP(jk.RBF(), inference=EveryOther()), x, y), [2.0], [1.0])


def test_a_subclass_of_exact_with_its_own_evidence_sees_no_padding():
    class Averaged(jk.Exact):
        def _evidence(self, kernel, X, residual, noise):
            return jk.Evidence(super()._evidence(kernel, X, residual, noise).value / len(X))

    values = [
        jk.log_marginal_likelihood(jk.GP(jk.RBF(), inference=m), x, y)
        for m in (Averaged(), jk.Exact())
    ]
    assert_allclose(40 * values[0], values[1])


def test_a_method_that_delegates_to_exact_by_its_released_import_works():
    from jaxkern.inference.base import Inference

    class FirstRows(Inference):
        rows: int

        def _evidence(self, kernel, *data):
            return jk.Exact()._evidence(kernel, *(array[: self.rows] for array in data))

        def _condition(self, kernel, *data):
            return jk.Exact()._condition(kernel, *(array[: self.rows] for array in data))

    found = jk.condition(jk.GP(jk.RBF(), inference=FirstRows(5)), x, y)
    assert_trees_close(
        jk.predict(found, x), jk.predict(jk.condition(jk.GP(jk.RBF()), x[:5], y[:5]), x)
    )

"""Equalities that read functions only at their centres take quicker steps to the same solution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from jaxkern.rkhs import collocation, constrained

X = np.linspace(0, 2, 60)
SLOPES, MIXED = jk.observe.derivatives(X), np.random.default_rng(0).permutation(60)[:9]
CURVE = jk.KernelFunction(jk.Matern52(1.0), jk.observe.stack(X, SLOPES), mean=jk.ConstantMean())
PAIR = jk.KernelFunction(jk.Matern32(0.5), X, np.zeros((60, 2)))


def riccati(f, start):
    return jk.evaluate(f, SLOPES) + jk.evaluate(f, X) ** 2, jk.evaluate(f, X[:1]) - start


def coupled(u, rows):
    (a, b), c = jk.evaluate(u["pair"], rows).T, jk.evaluate(u["curve"], rows)
    known = jk.evaluate(u["held"], rows + 0.01)
    return jnp.sinh(a) - c - rows, b + a * u["rate"] - known, jnp.cumsum(c) - 1, u["rate"] ** 3 - 2


CASES = {
    "functionals": {"unknowns": CURVE, "equalities": riccati, "args": 1.0},
    "several": {
        "unknowns": {
            "pair": PAIR,
            "curve": CURVE,
            "rate": 1.0,
            "held": jk.KernelFunction(jk.RBF(), [0.5], [1.0]),
        },
        "equalities": coupled,
        "args": X[MIXED],
        "frozen": lambda u: u["held"],
    },
}


@pytest.fixture
def used(monkeypatch):
    """Makes every problem count as large, and lists the searches by collocation."""
    seen, expander = [], collocation.Collocation.expander
    monkeypatch.setattr(constrained, "_FACTORED_FROM", 1)
    monkeypatch.setattr(
        collocation.Collocation, "expander", lambda *args: seen.append(1) or expander(*args)
    )
    return seen


@pytest.mark.parametrize("name", CASES)
def test_the_solution_is_that_of_the_general_method(name, used, monkeypatch):
    found = jk.min_norm(**CASES[name], tol=1e-8)
    monkeypatch.setattr(constrained, "collocated", lambda *_: None)
    expected = jk.min_norm(**CASES[name], tol=1e-8)
    assert used == [1]
    is_function = lambda node: isinstance(node, jk.KernelFunction)  # noqa: E731
    for a, b in zip(
        *(jax.tree.leaves(s.value, is_function) for s in (found, expected)), strict=True
    ):
        a, b = (jk.evaluate(f, X + 0.01) if is_function(f) else f for f in (a, b))
        assert_allclose(a, b, atol=1e-6)
    misses = jax.tree.leaves(CASES[name]["equalities"](found.value, CASES[name]["args"]))
    assert_allclose(found.violation, max(abs(miss).max() for miss in misses), atol=1e-8)


def test_its_derivative_is_that_of_the_equations_solution(used):
    def at_one(start):
        return jk.min_norm(CURVE, lambda f, _: riccati(f, start)).value(1.0)

    assert_allclose(jax.value_and_grad(at_one)(1.0), [1 / 2, 1 / 4], rtol=2e-3)
    assert used


@pytest.mark.parametrize(
    "at_start", [lambda f: f(0.0), lambda f: jk.evaluate(f, [1e-9])[0]], ids=["called", "elsewhere"]
)
def test_any_other_use_of_the_function_takes_the_general_method(at_start, used):
    found = jk.min_norm(CURVE, lambda f, _: (riccati(f, 1.0)[0], at_start(f) - 1)).value
    assert not used
    assert_allclose(jk.evaluate(found, X), 1 / (1 + X), rtol=2e-3)


def test_centres_that_rounding_merges_cannot_take_two_values(used):
    centres = np.append(X, X[5] + 1e-11)
    f, y = jk.KernelFunction(jk.Matern52(0.3), centres), np.append(0 * X, 1)
    found = jk.min_norm(f, lambda f, y: jnp.sinh(jk.evaluate(f, centres)) - y, args=y, throw=False)
    assert used and not found.converged and found.violation > 0.4

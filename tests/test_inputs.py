import decimal

import jax
import numpy as np
import pandas as pd
import pytest

import jaxkern as jk

X, y = np.array([[0.0, 1.0], [1.0, 0.0], [3.0, 1.0]]), np.array([2.0, 0.0, 1.0])


def likelihood(X, y):
    return jk.log_marginal_likelihood(jk.GP(jk.RBF()), X, y)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        lambda a: a.astype(int),
        lambda a: a.astype(np.uint8),
        lambda a: jax.numpy.asarray(a, int),
        lambda a: pd.DataFrame(a, index=[7, 3, 5]),
        lambda a: pd.DataFrame(a).convert_dtypes(),
        lambda a: pd.DataFrame(a).map(decimal.Decimal),
        np.ma.masked_array,
    ],
)
def test_data_as_users_hold_it_gives_the_result_of_clean_arrays(form):
    assert likelihood(form(X), form(y)) == likelihood(X, y)


def test_a_frame_may_mix_flags_and_numbers():
    frame = pd.DataFrame({"age": [0, 1, 3], "member": [True, False, True]})
    assert likelihood(frame, pd.Series(y)) == likelihood(X, y)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([0, np.nan, np.nan], "has nan at row 1"),
        ([[0, 1], [2, 3], [4, np.inf]], "has inf at row 2, column 1"),
        (np.ma.masked_array([0, 1, 2], [0, 0, 1]), "has nan at row 2"),
        ([0, None, 1], "has None at row 1"),
        (pd.Series([0, 1, None], dtype="Int64"), "at row 2"),
        (["1", "2", "3"], "holds text"),
        (pd.Series([1, "n/a", 3]), "has 'n/a' at row 1"),
        ([1j, 2, 3], "holds complex"),
        ([[1], [2, 3], [4]], "has rows of unequal length"),
        ([], r"has shape \(0,\)"),
        (1.0, r"has shape \(\)"),
        (np.ones((3, 1, 1)), r"has shape \(3, 1, 1\)"),
    ],
)
def test_bad_data_is_refused_with_the_argument_and_the_row(bad, message):
    with pytest.raises(ValueError, match=f"^X .*{message}"):
        likelihood(bad, y)
    with pytest.raises(ValueError, match=f"^y .*{message}"):
        likelihood(X, bad)


@pytest.mark.parametrize(
    "times", [1.7e9 + np.arange(40.0), 1_700_000_000 + 60 * np.arange(5000), [1.7e18, 1.7e18 + 1e9]]
)
def test_a_cast_that_merges_rows_is_refused(times):
    with pytest.raises(ValueError, match="Centre Z"):
        jk.gram(jk.RBF(), np.float32([0]), times)


def test_ordinary_float64_data_may_be_cast_to_float32():
    for column in (np.random.default_rng(0).random(10**6), 1958 + np.arange(600) / 12, [0.1]):
        found = jk.gram(jk.RBF(1e3), np.float32([0]), column)[0]
        np.testing.assert_allclose(found, np.exp(-np.square(column) / 2e6), rtol=1e-5)


def test_a_cast_that_merges_neighbours_but_keeps_the_spread_is_refused():
    t = 1.6e9 + np.r_[np.arange(50), 1e8 + np.arange(50)]
    gp, y = jk.GP(jk.RBF(10.0), noise_variance=0.01), np.tile(np.sin(np.arange(50) / 5), 2)
    assert jk.log_marginal_likelihood(gp, t, y) == pytest.approx(88.36, abs=0.01)
    for times in (t, np.r_[t[:50], np.linspace(0, 1e9, 5000)]):
        with pytest.raises(ValueError, match="merges rows"):
            jk.gram(jk.RBF(), np.float32([0]), times)


def test_targets_that_level_off_may_merge_in_float32():
    x = np.linspace(0, 1, 30)
    single = likelihood(np.float32(x), np.tanh(16 * x))
    np.testing.assert_allclose(single, likelihood(x, np.tanh(16 * x)), rtol=1e-5)


def aligned(values, dtype):
    """An array that JAX could take without a copy."""
    spare = np.zeros(len(values) + 16, dtype)
    array = spare[-spare.ctypes.data % 64 // spare.itemsize :][: len(values)]
    array[:] = values
    return array


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda a: jk.KernelFunction(jk.RBF(), a, a), float),
        (lambda a: jk.FunctionKernel(np.dot, {"weights": a}), float),
        (lambda a: jk.GP(jk.RBF(a), jk.LinearMean(a), inference=jk.Sparse(a)), float),
        (lambda a: jk.KernelFunction(jk.Categorical(9), a), float),
        (lambda a: jk.KernelFunction(jk.Columns(jk.Categorical(9), [0]), a), int),
        (lambda a: jk.condition(jk.GP(jk.Categorical(9)), a, a), int),
    ],
)
def test_an_object_does_not_change_with_the_array_that_it_was_built_from(build, dtype):
    array = aligned([1, 2, 3], dtype)
    built = build(array)
    before = [np.array(leaf) for leaf in jax.tree.leaves(built)]
    array[:] = 7
    np.testing.assert_equal([np.asarray(leaf) for leaf in jax.tree.leaves(built)], before)


def test_a_mask_inside_a_list_is_not_dropped():
    rows = list(np.ma.masked_array(X, [[0, 0], [0, 1], [0, 0]]))
    with pytest.raises(ValueError, match="X has nan at row 1, column 1"):
        likelihood(rows, y)
    with pytest.raises(ValueError, match="y has nan at row 2"):
        likelihood(X, [2.0, 0.0, np.ma.masked])
    with pytest.raises(ValueError, match="has nan at row 1"):
        jk.FunctionKernel(np.dot, rows[1])

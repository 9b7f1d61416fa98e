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
        (pd.date_range("2020", periods=3), "holds dates"),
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
    with jax.enable_x64(False), pytest.raises(ValueError, match="Centre X.*jax_enable_x64"):
        jk.gram_diagonal(jk.RBF(), times)


def test_ordinary_float64_data_passes_while_64_bit_mode_is_off():
    with jax.enable_x64(False):
        for column in (np.random.default_rng(0).random(10**6), 1958 + np.arange(600) / 12, [0.1]):
            assert jk.gram_diagonal(jk.RBF(), column).dtype == "float32"
        single = likelihood(X, y)
    np.testing.assert_allclose(single, likelihood(X, y), rtol=1e-6)

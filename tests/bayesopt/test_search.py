"""Every search here has two variables and at most 64 rows, so that they share one compilation."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxkern as jk
from jaxkern.bayesopt import minimize, suggest
from jaxkern.bayesopt.surrogate import padded_size

pytestmark = pytest.mark.heavy

KEY = jax.random.key(0)
BOUNDS = np.array([[-2.0, 3.0], [0.0, 10.0]])


def bowl(x):
    """Its minimum is 0, at (1, 4)."""
    return (x[0] - 1) ** 2 + 0.2 * (x[1] - 4) ** 2 + np.sin(x[0] - 1) ** 2


@pytest.fixture(scope="module")
def run():
    return minimize(KEY, bowl, BOUNDS, 12)


@pytest.mark.slow
@pytest.mark.parametrize("acquisition", ["expected_improvement", "confidence_bound", "thompson"])
def test_each_acquisition_finds_the_minimum(acquisition):
    result = minimize(KEY, bowl, BOUNDS, 30, acquisition=acquisition)
    assert result.fun == min(result.y) == bowl(result.x) < 2e-3
    assert result.y.tolist() == [bowl(x) for x in result.X] and result.X.shape == (30, 2)


def test_a_minimum_in_a_corner_is_reached_exactly():
    result = minimize(KEY, lambda x: x[0] - x[1], [[0.1, 0.7], [0.1, 0.7]], 12)
    assert result.x.tolist() == [0.1, 0.7] and np.all((result.X >= 0.1) & (result.X <= 0.7))


@given(st.integers(0, 10**6))
def test_the_first_points_fill_every_stratum(seed):
    X = minimize(jax.random.key(seed), bowl, [[0, 16]] * 2, 16, n_initial=16).X
    assert np.sort(np.floor(X), axis=0).T.tolist() == [list(range(16))] * 2
    assert len(np.unique(X // 4, axis=0)) == 16


def test_suggest_and_a_resumed_search_repeat_an_unbroken_one(run):
    for n in (0, 3, 9):
        X, y = pd.DataFrame(run.X[:n]), run.y[:n].tolist()
        np.testing.assert_array_equal(suggest(KEY, X, y, BOUNDS), run.X[n])
        np.testing.assert_array_equal(minimize(KEY, bowl, BOUNDS, 12, X=X, y=y).X, run.X)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_units_and_offsets_do_not_change_the_suggestion(run, unit):
    x = suggest(KEY, 1e9 + 1e3 * run.X[:9], unit * (run.y[:9] + 100), 1e9 + 1e3 * BOUNDS)
    np.testing.assert_allclose((x - 1e9) / 1e3, run.X[9], atol=1e-4)


@pytest.mark.parametrize("failure", [np.nan, np.inf, -np.inf])
def test_failures_are_kept_and_steered_away_from(failure):
    result = minimize(KEY, lambda x: failure if x[0] > 1.5 else bowl(x), BOUNDS, 35)
    failed = result.X[:, 0] > 1.5
    np.testing.assert_array_equal(result.y[failed], failure)
    assert 0 <= result.fun < 2e-3 and 0 < failed.sum() < 12


def test_an_objective_that_always_fails_gives_nan_and_a_warning():
    with pytest.warns(jk.ConvergenceWarning, match="not finite at any point"):
        result = minimize(KEY, lambda x: np.nan, BOUNDS, 9)
    assert np.isnan([result.fun, *result.x]).all() and len(np.unique(result.X, axis=0)) == 9


def test_a_constant_objective_is_explored_and_repeated_rows_do_no_harm():
    X = minimize(KEY, lambda x: 7, BOUNDS, 14, X=[[0, 1]] * 6, y=[7] * 6).X
    assert len(np.unique(X.round(2), axis=0)) >= 8 and np.isfinite(X).all()


@pytest.mark.parametrize("error", [ZeroDivisionError("in the model"), KeyboardInterrupt()])
def test_an_exception_reaches_the_caller_with_every_earlier_evaluation(run, error):
    seen = []

    def fragile(x):
        if len(seen) == 8:
            raise error
        value = bowl(x)
        x[:] = 0  # an objective may change its argument
        return value

    with pytest.raises(type(error), match="8 finished evaluations") as caught:
        minimize(KEY, fragile, BOUNDS, 12, callback=seen.append)
    assert caught.value is error
    for result in (error.partial_result, seen[-1]):
        np.testing.assert_array_equal(np.c_[result.X, result.y], np.c_[run.X, run.y][:8])


def test_a_noisy_search_reports_the_models_best_and_not_the_luckiest():
    rng = np.random.default_rng(0)
    result = minimize(KEY, lambda x: bowl(x) + 0.5 * rng.normal(), BOUNDS, 50, noisy=True)
    assert bowl(result.x) < 0.2 and abs(result.fun - bowl(result.x)) < 0.3
    assert result.y.min() < result.fun - 0.4


def test_growing_data_compile_only_when_they_double(run, caplog):
    with jax.log_compiles():
        minimize(jax.random.key(1), bowl, BOUNDS, 64)
    assert "Compiling" not in caplog.text
    sizes = {padded_size(n) for n in range(1, 500)}
    assert sizes == {64, 128, 256, 512}


@pytest.mark.slow
def test_suggest_works_under_jit_in_float32(run):
    with jax.enable_x64(False):
        x = jax.jit(suggest, static_argnames="acquisition")(
            KEY, run.X, run.y, BOUNDS, acquisition="confidence_bound"
        )
    assert x.dtype == np.float32 and bowl(np.asarray(x)) < 0.05


def test_the_search_is_in_float64_and_the_users_functions_in_their_own_mode(run):
    seen = set()

    def note(_):
        seen.add(jax.dtypes.canonicalize_dtype(float).name)

    with jax.enable_x64(False):
        result = minimize(KEY, lambda x: note(x) or bowl(x), BOUNDS, 12, callback=note)
    assert seen == {"float32"}
    np.testing.assert_array_equal(result.X, run.X)


def test_the_progress_bar_shows_the_best_value(capsys):
    minimize(KEY, lambda x: np.array([2.5]), [0, 1], 3, progress=True)
    assert "best 2.5" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change, message",
    [
        ({"key": 0}, "key is 0"),
        ({"f": 3}, "f is 3"),
        ({"f": lambda x: x}, "f returned array"),
        ({"f": lambda x: None}, "f returned None"),
        ({"f": lambda x: "1.5"}, "f returned '1.5'"),
        ({"bounds": np.zeros((2, 3))}, r"bounds has shape \(2, 3\)"),
        ({"bounds": [[0, 1], [2, 2]]}, "bounds has 2.0 at row 1"),
        ({"bounds": [[0, np.inf]]}, "bounds has inf"),
        ({"n_evaluations": 0}, "n_evaluations is 0"),
        ({"acquisition": "ei"}, "acquisition is 'ei'.*thompson"),
        ({"n_initial": 0}, "n_initial is 0"),
        ({"X": [[0, 1]]}, "need both"),
        ({"X": [[0, 1]], "y": [1, 2]}, r"y has shape \(2,\)"),
        ({"X": [[0, 1]], "y": ["a"]}, "y must hold real numbers"),
        ({"X": [[0, np.nan]], "y": [1]}, "X has nan"),
        ({"X": [[0, 11]], "y": [1]}, "X has 11.0 at row 0, column 1.*within bounds"),
        ({"X": [[0, 1]] * 4, "y": [1] * 4}, "counts the 4 rows of X"),
    ],
)
def test_minimize_refuses_bad_input_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        minimize(**{"key": KEY, "f": bowl, "bounds": BOUNDS, "n_evaluations": 3} | change)


def test_a_masked_value_is_a_failure_and_a_masked_point_is_refused(run):
    X, y = run.X[:9], np.ma.masked_array(run.y[:9], np.arange(9) == 2)
    for values in (y, list(y)):
        np.testing.assert_array_equal(
            suggest(KEY, X, values, BOUNDS), suggest(KEY, X, y.filled(np.nan), BOUNDS)
        )
    assert np.isnan(minimize(KEY, lambda x: np.ma.masked, BOUNDS, 10, X=X, y=y).y[[2, 9]]).all()
    with pytest.raises(ValueError, match="X has nan"):
        suggest(KEY, list(np.ma.masked_greater(X, 1)), y, BOUNDS)

"""Mixed spaces, batches and measured constraints."""

import itertools

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.spatial.distance import pdist

from jaxkern import ConvergenceWarning
from jaxkern.bayesopt import Choice, Integer, Real, minimize, suggest

pytestmark = pytest.mark.heavy

KEY, BOX = jax.random.key(0), [[-2.0, 2.0]] * 2
SPACE = {"rate": Real(1e-5, 1, log=True), "depth": Integer(1, 9), "kind": Choice(["a", "b", None])}


def bowl(x):
    return (x[0] + 0.5) ** 2 + (x[1] - 0.3) ** 2


def tuning(point):
    cost = {"a": 1, "b": 0, None: 2}[point["kind"]]
    return (np.log10(point["rate"]) + 3) ** 2 + 0.1 * (point["depth"] - 6) ** 2 + cost


def gramacy(x):
    wave = x[0] + 2 * x[1] + 0.5 * np.sin(2 * np.pi * (x[0] ** 2 - 2 * x[1])) - 1.5
    return x[0] + x[1], [wave, 1.5 - x[0] ** 2 - x[1] ** 2]


@pytest.mark.slow
def test_a_minimum_on_the_edge_is_not_repeated():
    result = minimize(KEY, lambda x: np.exp(-x[0]), [[0, 2]], 20)
    assert len(np.unique(result.X)) == 20 and result.x[0] == 2


def test_a_cliff_does_not_hide_the_valley():
    assert minimize(KEY, lambda x: 1e6 if x.sum() > 1 else bowl(x), BOX, 30).fun < 1e-3


@pytest.mark.parametrize(
    "keys", [pytest.param(1, marks=pytest.mark.slow), pytest.param(10, marks=pytest.mark.release)]
)
def test_gramacys_constrained_minimum_is_found(keys):
    runs = [
        minimize(jax.random.key(i), gramacy, [[0, 1]] * 2, 40, n_constraints=2) for i in range(keys)
    ]
    assert 0.5997 < np.median([run.fun for run in runs]) < 0.6098
    assert min(gramacy(runs[0].x)[1]) >= 0
    assert runs[0].constraints.tolist() == [gramacy(x)[1] for x in runs[0].X]
    X, y, measured = (each[:20] for each in (runs[0].X, runs[0].y, runs[0].constraints))
    next_point = suggest(KEY, X, y, [[0, 1]] * 2, constraints=measured)
    np.testing.assert_array_equal(next_point, runs[0].X[20])


UNIT = [[0, 1]] * 2


def test_a_boolean_constraint_is_pass_or_fail():
    def f(x):
        return (x[0] - 0.8) ** 2 + (x[1] - 0.7) ** 2, [x.sum() <= 1]

    run = minimize(KEY, f, UNIT, 25, n_constraints=1)
    assert run.feasible.tolist() == (run.X.sum(axis=1) <= 1).tolist()
    assert 0.125 <= run.fun < 0.16  # the squared distance to the line is 0.125


@pytest.mark.parametrize(
    "form", [list, lambda rows: np.array(rows, object), pd.DataFrame, "polars"]
)
def test_booleans_beside_numbers_stay_pass_or_fail(form):
    rows = [[False, 0.0], [True, 0.0], [True, -2.0]]
    given = pl.DataFrame(rows, orient="row") if form == "polars" else form(rows)
    X, y = [[0, 0], [1, 1], [0, 1]], [1, 2, 0]
    run = minimize(
        KEY, lambda x: (-1, [np.False_, 3.0]), UNIT, 4, X=X, y=y, n_constraints=2, constraints=given
    )
    assert run.constraints.tolist() == [[-1, 0], [1, 0], [1, -2], [-1, 3]] and run.fun == 2


def in_a_noisy_disc(seed, n_evaluations, **earlier):
    """The minimum is −1, at (½, ½)."""
    rng = np.random.default_rng(seed)

    def f(x):
        return -x.sum(), [0.5 - x @ x + 0.1 * rng.standard_normal()]

    key = jax.random.key(seed)
    return minimize(key, f, UNIT, n_evaluations, noisy=True, n_constraints=1, **earlier)


@pytest.mark.release
@pytest.mark.parametrize("seed", [*range(11), 63])
def test_a_noisy_constraint_is_met_near_the_minimum_on_every_key(seed):
    run = in_a_noisy_disc(seed, 40)
    assert abs(run.x.sum() - 1) < 0.1 and run.x @ run.x < 0.56 and run.feasible[6:].sum() > 5


@pytest.mark.parametrize(
    "X",
    [
        [[0.2, 0.5], [0.7, 0.7], [0.9, 0.8], [0.45, 0.3], [0.3, 0.9], [0.52, 0.15]],
        [[0.2, 0.3], [0.9, 0.8], [0.7, 0.99], [0.4, 0.2], [0.95, 0.76], [0.1, 0.45]],
    ],
    ids=["margins", "values"],
)
def test_first_points_that_happen_to_be_alike_do_not_hide_the_feasible_region(X):
    X = np.array(X)
    run = in_a_noisy_disc(0, 18, X=X, y=-X.sum(axis=1), constraints=0.5 - (X**2).sum(axis=1))
    assert abs(run.x.sum() - 1) < 0.15 and run.feasible[6:].any()


def test_a_point_that_only_noise_made_feasible_is_not_the_answer():
    X = np.repeat([[0.1, 0.1], [0.9, 0.9]], 8, axis=0)
    margins = np.r_[np.full(8, 0.5), 0.1, -0.5, -0.9, -0.3, -0.6, -0.2, -0.7, -0.4]
    options = {"noisy": True, "n_constraints": 1, "X": X, "y": -X.sum(axis=1)}
    assert minimize(KEY, bowl, UNIT, 16, constraints=margins, **options).x.tolist() == [0.1, 0.1]
    with pytest.warns(ConvergenceWarning, match="but for noise"):
        run = minimize(KEY, bowl, UNIT, 16, constraints=np.tile(margins[8:], 2), **options)
    assert np.isnan(run.fun)


def test_a_batch_and_its_pending_points_are_distinct():
    run = minimize(KEY, bowl, BOX, 8)
    first = suggest(KEY, run.X, run.y, BOX, batch_size=4)
    second = suggest(KEY, run.X, run.y, BOX, batch_size=1, pending=first)
    assert first.shape == (4, 2) and second.shape == (1, 2)
    assert pdist(np.vstack([run.X, first, second])).min() > 1e-3


@pytest.mark.parametrize("stop", [2, 8, 9, 11])
def test_a_search_resumes_in_the_middle_of_a_batch(stop):
    whole = minimize(KEY, bowl, BOX, 16, batch_size=4)
    resumed = minimize(KEY, bowl, BOX, 16, batch_size=4, X=whole.X[:stop], y=whole.y[:stop])
    np.testing.assert_array_equal(resumed.X, whole.X)


@pytest.mark.slow
def test_a_mixed_space_is_searched_and_resumed_from_a_frame():
    run = minimize(KEY, tuning, SPACE, 35)
    assert run.x["kind"] == "b" and run.fun < 0.15
    assert all(type(p["depth"]) is int and 1e-5 <= p["rate"] <= 1 for p in run.X)
    frame = pd.DataFrame(run.X[:20], dtype=object)[["kind", "depth", "rate"]]
    assert suggest(KEY, frame, run.y[:20], SPACE) == run.X[20]


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 5])
def test_a_small_space_is_exhausted_before_it_is_revisited(batch_size):
    space = {"n": Integer(1, 5), "kind": Choice(["abc", "b", "c"])}
    run = minimize(KEY, lambda p: p["n"] + len(p["kind"]), space, 17, batch_size=batch_size)
    seen = {tuple(point.values()) for point in run.X[:15]}
    assert seen == set(itertools.product(range(1, 6), ["abc", "b", "c"]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Real(0, 1, log=True), "log"),
        (lambda: Real(2, 1), "lower"),
        (lambda: Integer(0.5, 3), "lower"),
        (lambda: Choice([]), "values"),
        (lambda: suggest(KEY, [{"rate": 0.1, "depth": 2}], [1], SPACE), "kind"),
        (lambda: suggest(KEY, [{"rate": 0.1, "depth": 2, "kind": "z"}], [1], SPACE), "'z'"),
        (lambda: suggest(KEY, [{"rate": 0.1, "depth": 2.5, "kind": "a"}], [1], SPACE), "2.5"),
        (lambda: suggest(KEY, [[0, 0]], [1], BOX, constraints=[[1], [2]]), "constraints"),
        (lambda: minimize(KEY, bowl, BOX, 3, n_constraints=1), "f returned"),
        (lambda: minimize(KEY, bowl, BOX, 3, batch_size=0), "batch_size"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()

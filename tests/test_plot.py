import types

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxkern as jk
from jaxkern import plot
from tests.problems import sine

x, y = sine()
GP, KEY = jk.GP(jk.RBF(0.3), noise_variance=0.01), jax.random.key(0)


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_band_shows_the_data_the_mean_and_the_interval_in_order(ax):
    posterior = jk.condition(GP, x, y)
    assert plot.band(posterior, x[::-1], data=(x, y), level=0.9, ax=ax) is ax
    expected = jk.predict(posterior, x)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], [y, expected.mean])
    outline = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(np.unique(outline), np.unique(expected.interval(0.9)))


def test_draws_shows_the_draws_of_its_key(ax):
    lines = plot.draws(KEY, GP, x, 3).lines
    np.testing.assert_allclose([line.get_ydata() for line in lines], jk.sample(KEY, GP, x, 3))


def test_gram_shows_the_matrix(ax):
    np.testing.assert_allclose(
        plot.gram(jk.Linear(), x, ax=ax).images[0].get_array(), np.outer(x, x)
    )


def test_losses_leaves_out_padding_and_search_skips_failures_and_infeasible_points(ax):
    result = types.SimpleNamespace(losses=[3, 2, 2], steps=2)
    assert list(plot.losses(result, ax=ax).lines[0].get_ydata()) == [3, 2]
    limits = np.array([[0], [0], [-1], [1]])
    result = jk.bayesopt.SearchResult(None, 1, None, np.array([3, np.nan, 2, 1]), limits)
    assert list(plot.search(result).lines[1].get_ydata()) == [3, 3, 3, 1]


def test_surface_puts_the_first_column_across(ax):
    first = jk.KernelFunction(jk.Linear(), [[1, 0]], [1])
    contours = plot.surface(first, [[0, 1], [5, 9]], data=([[0.5, 6]], [1]), ax=ax).collections[0]
    lowest = contours.get_paths()[0].vertices
    assert lowest[:, 0].max() < 0.1 and (lowest[:, 1].min(), lowest[:, 1].max()) == (5, 9)


def test_the_wrong_number_of_columns_is_refused(ax):
    with pytest.raises(ValueError, match=r"\(3, 2\).*surface"):
        plot.band(GP, np.ones((3, 2)), ax=ax)


def test_band_shows_a_chosen_output_without_its_gaps(ax):
    Y = np.c_[y, np.where(x < 0.5, 2 * y, np.nan)]
    posterior = jk.condition(jk.MultiOutputGP(jk.RBF(), 2), x, Y, where=~np.isnan(Y))
    points, mean = plot.band(posterior, x, data=(x, Y), output=1, ax=ax).lines
    np.testing.assert_allclose(points.get_ydata(), 2 * y[:20])
    np.testing.assert_allclose(mean.get_ydata(), jk.predict(posterior, x).mean[:, 1])
    with pytest.raises(ValueError, match="output="):
        plot.band(posterior, x, ax=ax)


def test_axes_show_dates_and_names(ax):
    series = pd.Series(y, pd.date_range("2020", periods=40, name="day"), name="sales in $ or $")
    posterior = jk.condition(GP, series.index, series)
    plot.band(posterior, series.index.to_numpy(), data=(series.index, series), ax=ax)
    ax.figure.canvas.draw()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("day", series.name)
    assert "Feb" in [label.get_text() for label in ax.get_xticklabels()]
    np.testing.assert_array_equal(ax.lines[1].get_xdata(), series.index)


PLANE = jk.KernelFunction(
    jk.Linear(), pd.DataFrame({"east": [1], "depth": [10], "north": [2]}), [1]
)


def test_surface_holds_other_columns_and_is_a_map(ax):
    contours = plot.surface(PLANE, [[0, 1], [0, 2]], held={"depth": 3}, ax=ax).collections[0]
    assert (contours.zmin, contours.zmax) == (30, 35)
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_aspect()) == ("east", "north", 1)
    assert plot.surface(PLANE, [[0, 1], [0, 99]], held={1: 3}).get_aspect() == "auto"
    with pytest.raises(ValueError, match="held="):
        plot.surface(PLANE, [[0, 1], [0, 2]], ax=ax)


def test_surface_takes_the_rows_of_a_grid_with_holes(ax):
    rows = [[0, 1, 0], [1, 2, 0], [0, 3, 1]]
    cells = plot.surface(PLANE, rows=rows, columns=["east", "north"], ax=ax).collections[0]
    np.testing.assert_allclose(cells.get_array().filled(np.nan), [[10, 21], [32, np.nan]])


def test_variogram_shows_the_residuals_semivariance_beside_the_models(ax):
    t, values = np.arange(40.0), (-1.0) ** np.arange(40)
    gp = jk.GP(jk.Matern12(2, 3), jk.LinearMean(5.0), 0.5)
    data, model = plot.variogram(t, values + 5 * t, gp, bins=3, cutoff=3.3, ax=ax).lines
    np.testing.assert_allclose(data.get_xydata(), [[1, 2], [2, 0], [3, 2]])
    np.testing.assert_allclose(model.get_ydata(), 3.5 - 3 * np.exp(-np.array([1, 2, 3]) / 2))


def test_diagnostics_shows_leave_one_out_residuals_and_their_coverage(ax):
    residuals, coverage = (axes.lines[0] for axes in plot.diagnostics(GP, x, y))
    expected = jk.leave_one_out(GP, x, y)
    z = np.asarray((y - expected.mean) / expected.std)
    np.testing.assert_allclose(residuals.get_ydata(), z)
    assert coverage.get_ydata()[9] == np.mean(abs(z) <= 0.6745)

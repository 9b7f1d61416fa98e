import types

import jax
import matplotlib.pyplot as plt
import numpy as np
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


def test_losses_leaves_out_padding_and_search_skips_failures(ax):
    result = types.SimpleNamespace(losses=[3, 2, 2], steps=2, y=[3, np.nan, 4, 1])
    assert list(plot.losses(result, ax=ax).lines[0].get_ydata()) == [3, 2]
    assert list(plot.search(result).lines[1].get_ydata()) == [3, 3, 3, 1]


def test_surface_puts_the_first_column_across(ax):
    first = jk.KernelFunction(jk.Linear(), [[1, 0]], [1])
    contours = plot.surface(first, [[0, 1], [5, 9]], data=([[0.5, 6]], [1]), ax=ax).collections[0]
    lowest = contours.get_paths()[0].vertices
    assert lowest[:, 0].max() < 0.1 and (lowest[:, 1].min(), lowest[:, 1].max()) == (5, 9)


def test_the_wrong_number_of_columns_is_refused(ax):
    with pytest.raises(ValueError, match=r"\(3, 2\).*surface"):
        plot.band(GP, np.ones((3, 2)), ax=ax)

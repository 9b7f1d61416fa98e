"""Pictures on the scale of y, of the chance of exceeding a threshold, and of components."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxkern as jk
from jaxkern import plot

x = np.array([2.0, 0.0, 1.0])
ORDER, Z = np.argsort(x), stats.norm.ppf(0.95)


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def prior(likelihood, weights=1.0):
    """f is N(x·weights − 1, ½²)."""
    return jk.LatentGP(jk.RBF(1.0, 0.25), likelihood, jk.LinearMean(weights, -1.0))


def ends_of(ax):
    vertices = ax.collections[0].get_paths()[0].vertices
    heights = [vertices[vertices[:, 0] == place, 1] for place in np.unique(vertices[:, 0])]
    return np.array([[min(each), max(each)] for each in heights]).T


def test_a_band_on_the_scale_of_y_is_of_the_rate_itself():
    exposure, model = np.array([10, 20, 30]), prior(jk.ZeroInflated(jk.Poisson(), 0.25))
    ax = plot.band(model, x, scale="y", level=0.9, given={"exposure": exposure})
    rate = stats.lognorm(0.5, scale=(0.75 * exposure * np.exp(x - 1))[ORDER])
    assert_allclose(ax.lines[0].get_ydata(), rate.mean())
    assert_allclose(ends_of(ax), rate.interval(0.9), rtol=1e-6)


def test_a_band_shows_the_chance_that_f_a_prevalence_or_a_count_exceeds_a_threshold():
    def line(model, **options):
        return plot.band(model, x, **options).lines[0].get_ydata()

    model, f = prior(jk.Binomial()), stats.norm(np.sort(x) - 1, 0.5)
    assert_allclose(line(model, above=0.3), f.sf(0.3))
    assert_allclose(line(model, above=0.3, scale="y"), f.sf(special.logit(0.3)), rtol=1e-6)
    assert_allclose(
        line(model, above=3, scale="y", given={"trials": 10}), f.sf(np.log(3 / 7)), 1e-6
    )
    chances = special.expit(f.ppf(np.linspace(0, 1, 4001)[1::2, None]))
    found = line(model, above=3, noisy=True, given={"trials": 10})
    assert_allclose(found, stats.binom(10, chances).sf(3).mean(axis=0), atol=1e-4)


def test_a_surface_shows_a_prevalence_its_spread_and_its_chance_of_exceeding():
    rows, model = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]), prior(jk.Binomial(), [1.0, 2.0])

    def cells(**options):
        return plot.surface(model, rows=rows, scale="y", **options).collections[0]

    f = stats.norm(np.arange(4) - 1, 0.5)
    chances = special.expit(f.ppf(np.linspace(0, 1, 40_001)[1::2, None]))
    assert_allclose(cells().get_array().ravel(), chances.mean(axis=0), atol=1e-5)
    assert_allclose(cells(statistic="std").get_array().ravel(), chances.std(axis=0), rtol=1e-3)
    found = cells(above=0.5)
    assert_allclose(found.get_array().ravel(), f.sf(0), rtol=1e-6)
    assert found.get_clim() == (0, 1)


def test_a_class_has_a_band_for_its_probability():
    model = jk.LatentGP(jk.RBF(1.0, 0.5), jk.Softmax(2))
    ends = ends_of(plot.band(model, x, scale="y", output=1, level=0.9))
    assert_allclose(ends[:, 0], special.expit([-Z, Z]), atol=2e-3)
    with pytest.raises(ValueError, match="output is None"):
        plot.band(model, x, scale="y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": "log"}, "'f' or 'y'"),
        ({"above": [1, 2]}, "one number"),
        ({"above": 1, "data": (x, x)}, "no place"),
    ],
)
def test_options_that_show_nothing_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        plot.band(prior(jk.Binomial()), x, **options)


@pytest.mark.slow
def test_each_component_is_centred_and_has_its_band():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": np.linspace(20, 70, 12), "firm": rng.choice(["$a", "$b$"], 12)})
    kernel = jk.Columns(jk.RBF(10.0), ["age"]) + jk.Grouped(jk.Constant(), "firm")
    posterior = jk.condition(jk.GP(kernel, noise_variance=0.1), table, 5 + rng.normal(size=12))
    curve, groups = plot.components(posterior, table, level=0.9)
    smooth, own = (jk.predict(jk.component(posterior, i, centered=True), table) for i in (0, 1))
    assert_allclose(ends_of(curve)[:, [0, -1]], np.array(smooth.interval(0.9))[:, [0, -1]])
    assert_allclose(groups.lines[0].get_ydata(), pd.Series(own.mean).groupby(table.firm).mean())
    assert [label.get_text() for label in groups.get_xticklabels()] == ["$a", "$b$"]
    assert (curve.get_xlabel(), groups.get_xlabel()) == ("age", "firm")

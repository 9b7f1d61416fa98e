"""The files in format_3/ were written from `objects()` for release 0.3. Never rewrite them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxkern as jk
from tests.test_format_2 import Logistic

FOLDER = Path(__file__).with_name("format_3")
X, y = np.array([0.0, 1.0, 2.0, 4.0, 5.0, 7.0]), np.array([1.0, 0.0, 2.0, 1.0, 3.0, 4.0])
FRAME = pd.DataFrame(
    {
        "day": pd.Timestamp("2020-01-01", tz="America/Chicago") + pd.to_timedelta(X, "D"),
        "shop": list("abcbca"),
        "price": [3.0, 1.0, 4.0, 1.5, 5.0, 2.0],
        "sales": y,
    }
)
LATER = FRAME.loc[[1, 2], ["price", "shop", "day"]]
KERNEL = jk.Matern32(2)


def objects():
    """Each file's name and contents."""
    dated, bounds = jk.Columns(KERNEL, ["day"]), {"noise_variance": (3, 9)}
    shops = jk.GP(dated * jk.Columns(jk.Categorical(3), ["shop"]))
    counts = jk.LatentGP(dated, jk.Poisson(), jk.Trend(["price", "shop"]))
    seasonal = jk.GP(KERNEL * jk.Periodic(0.3, period=3), inference=jk.StateSpace())
    at_mode = jk.LatentGP(KERNEL, jk.Poisson(), inference=jk.Laplace(jk.StateSpace()))
    fitted = jk.fit(shops, FRAME, y, frozen="kernel", bounds=bounds).model
    slopes = jk.observe.stack(FRAME[["day"]][:3], jk.observe.derivatives(FRAME[["day"]][3:]))
    own = jk.Grouped(jk.Columns(KERNEL, ["day"]), "shop")
    intercepts = jk.GP(jk.Grouped(jk.Constant(), "shop"), jk.Trend(), inference=jk.Panel())
    panel = jk.condition(jk.GP(dated + own, inference=jk.Panel(LATER)), FRAME, y)
    zeros = jk.LatentGP(dated, jk.Censored(jk.ZeroInflated(jk.Gamma(2.0))))
    rates = jk.infer(jk.LatentGP(dated, jk.Poisson(), jk.ConstantMean()), FRAME, y)
    successes = jk.LatentGP(dated, jk.Binomial())
    mixture = jk.infer(jk.GP(dated, jk.ConstantMean()), FRAME, y)
    unknown = jk.infer(jk.LatentGP(dated, Logistic(), inference=jk.Laplace()), FRAME, y)
    return {
        "intercepts": jk.condition(intercepts, FRAME, y),
        "panel": panel,
        "centred": jk.component(panel, 0, centered=True, include_mean=True),
        "censored": jk.condition(zeros, FRAME, y, given={"censored": [0, 0, 1, 0, -1, 0]}),
        "successes": jk.condition(successes, FRAME, y, given={"trials": 5}),
        "likelihoods": [jk.Normal(0.5), jk.Beta(3.0), jk.Ordinal(3)],
        "mixture": mixture,
        "mixed": [jk.predict(mixture, LATER), jk.predict(rates, LATER, noisy=True)],
        "density": jk.predict(unknown, LATER, noisy=True),
        "frame": jk.condition(shops, FRAME, y),
        "trend": jk.condition(counts, FRAME, y),
        "inducing": jk.condition(jk.GP(shops.kernel, inference=jk.Sparse(LATER)), FRAME, y),
        "outputs": jk.condition(jk.MultiOutputGP(dated, 2), FRAME, FRAME[["sales", "price"]]),
        "slopes": jk.condition(jk.GP(KERNEL, noise_variance=[0.1, 0.2]), slopes, y),
        "seasonal": jk.condition(seasonal, X, y),
        "laplace": jk.condition(at_mode, X, y),
        "vecchia": jk.condition(jk.GP(dated, inference=jk.Vecchia(2, rank=2)), FRAME, y),
        "iterative": jk.condition(jk.GP(dated, inference=jk.Iterative()), FRAME, y),
        "summary": jk.summary(fitted, FRAME, y, frozen="kernel.kernels[1]", bounds=bounds),
    }


def answers(name, saved):
    """Numbers that rest on all of an object."""
    if name == "summary":
        found = [
            jk.log_marginal_likelihood(saved.estimates, LATER, y[:2]),
            "on a bound" in repr(saved),
        ]
    elif name == "likelihoods":
        found = [each.log_density(y, 0.3) for each, y in zip(saved, [1.0, 0.4, 1.0], strict=True)]
    elif name == "density":
        found = [saved.log_density(y[:2])]
    elif name == "mixed":
        found = [[*each.interval(), each.log_density(y[:2])] for each in saved]
    else:
        prediction = jk.predict(saved, [1.5, 3.0] if name in ("seasonal", "laplace") else LATER)
        found = [prediction.mean, prediction.variance]
    return np.concatenate([np.ravel(np.asarray(part)) for part in found]).tolist()


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jk")))
def test_a_file_gives_the_answers_that_it_gave_when_it_was_saved(name):
    stored = json.loads((FOLDER / "answers.json").read_text())
    saved = jk.load(FOLDER / f"{name}.jk", like=Logistic() if name == "density" else None)
    assert_allclose(answers(name, saved), stored[name], 1e-7, 1e-9)


def test_a_file_keeps_the_time_zone():
    with pytest.raises(ValueError, match="America/Chicago"):
        jk.predict(jk.load(FOLDER / "frame.jk"), LATER.assign(day=pd.Timestamp("2020-01-02")))

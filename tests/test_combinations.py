"""Each cell of the tables in docs/combinations.md works, or is refused with a way that does."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkern as jk

X, KEY, KERNEL = np.array([0.0, 0.7, 1.5, 2.0, 3.1]), jax.random.key(0), jk.Matern52(1.5)
y = np.array([1.0, 0.0, 2.0, 1.0, 3.0])
METHODS = {
    "Exact": jk.Exact(),
    "Iterative": jk.Iterative(),
    "Sparse": jk.Sparse([0.5, 2.5]),
    "StateSpace": jk.StateSpace(),
    "Vecchia": jk.Vecchia(2),
    "Laplace": jk.Laplace(),
    "Variational": jk.Variational([0.5, 2.5]),
}


def model(method, kernel=KERNEL, **options):
    if method in ("Laplace", "Variational"):
        return jk.LatentGP(kernel, jk.Poisson(), inference=METHODS[method], **options)
    return jk.GP(kernel, inference=METHODS[method], **options)


def posterior(method, **options):
    return jk.condition(model(method, **options), X, y)


def evidence(gp, X=X, y=y, **options):
    return jk.log_marginal_likelihood(gp, X, y, **options)


def of_likelihood(likelihood):
    return lambda m: evidence(jk.LatentGP(KERNEL, likelihood, inference=METHODS[m]))


def in_batches(m):
    options = {"optimizer": optax.sgd(0.0), "steps": 20, "key": KEY, "batch_size": 5}
    return jk.fit(model(m), X, y, **options).losses


FEATURES = {
    "any kernel": lambda m: evidence(model(m, jk.RBF())),
    "`where=`": lambda m: evidence(model(m), where=y > 0),
    "`observe`": lambda m: evidence(
        model(m), jk.observe.stack(X[:3], jk.observe.derivatives(X[3:]))
    ),
    "`y_variance=`": lambda m: evidence(model(m), y_variance=y / 10),
    "`Trend`": lambda m: evidence(model(m, mean=jk.Trend())),
    "a noise function": lambda m: evidence(
        jk.GP(KERNEL, noise_variance=lambda x: jnp.exp(-x[0]), inference=METHODS[m])
    ),
    "`MultiOutputGP`": lambda m: evidence(
        jk.MultiOutputGP(KERNEL, 2, inference=METHODS[m]), y=np.c_[y, X]
    ),
    "labels and counts": of_likelihood(jk.NegativeBinomial()),
    "`StudentT`": of_likelihood(jk.StudentT()),
    "`Softmax`, `Heteroscedastic`": of_likelihood(jk.Softmax(4)),
    "`batch_size=`": in_batches,
    "`leave_one_out`": lambda m: jk.leave_one_out(model(m), X, y).mean,
    "`update`": lambda m: jk.predict(jk.update(posterior(m), [4.0], [1.0]), X).mean,
    "`mean_function`": lambda m: posterior(m).mean_function(0.3),
    "`component`": lambda m: (
        jk.predict(jk.component(posterior(m, kernel=KERNEL + jk.Matern12()), 0), X).variance
    ),
    "`sample_functions`": lambda m: jk.sample_functions(
        KEY, posterior(m), 1, num_features=8
    ).evaluate(X),
}


def cells():
    page = (Path(__file__).parents[1] / "docs/combinations.md").read_text()
    head, _, *rows = (line[2:-2].split(" | ") for line in page.splitlines() if line[:1] == "|")
    for feature, *marks in rows:
        for method, mark in zip(head[1:], marks, strict=True):
            marks = [pytest.mark.release] if mark == "yes" else [pytest.mark.slow]
            method = method.strip("`")
            yield pytest.param(feature, method, mark, id=f"{feature}-{method}", marks=marks)


def test_the_table_has_every_pair():
    assert {cell.values[:2] for cell in cells()} == {(f, m) for f in FEATURES for m in METHODS}


@pytest.mark.parametrize(("feature", "method", "mark"), list(cells()))
def test_a_pair_works_or_is_refused_with_one_that_does(feature, method, mark):
    if mark == "yes":
        assert np.isfinite(FEATURES[feature](method)).all()
        return
    with pytest.raises(ValueError) as refusal:
        FEATURES[feature](method)
    others = set(METHODS) - {method} | {
        "GP",
        "likelihood",
        "predict",
        "condition",
        "sample",
        "ConstantMean",
    }
    assert re.search(rf"\b({'|'.join(others)})\b", str(refusal.value))

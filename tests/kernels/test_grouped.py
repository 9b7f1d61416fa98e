import hypothesis.strategies as st
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from numpy.testing import assert_allclose

import jaxkern as jk

GROUP = np.array([0, 1, 0, 2, 1, 0, 2, 1])
DAY = np.array([0.0, 0.5, 1.0, 0.2, 2.0, 2.5, 1.7, 1.1])
Y = np.sin(DAY) + GROUP
# Two unseen groups, of which the first has two rows.
NEW_GROUP, NEW_DAY = np.array([1, 3, 4, 3]), np.array([0.7, 0.1, 0.3, 0.9])
KERNEL = jk.Grouped(jk.Constant(2.0), "g") + jk.Grouped(jk.Columns(jk.RBF(1.0), ["day"]), "g")

LABELS = {
    "integers": [308, -4, 0, 7, 1],
    "text": ["ann", "bob", "cy", "al", "zed"],
    "text that reads as numbers": ["007", "7", "7.0", "07", "8"],
    "text that differs in case": ["a", "A", "a ", "b", "B"],
    "integers past float64": [2**62, 2**62 + 1, 2**62 + 2, 2**62 + 3, 5],
    "integers, and then text": [1, 2, 3, "new", "other"],
    "text, and then integers": ["a", "b", "c", 0, 1],
}


def table(labels, groups, days):
    return pd.DataFrame({"note": None, "g": [labels[g] for g in groups], "day": days})


def k(g, s, h, t):
    return (g[:, None] == h) * (2 + np.exp(-((s[:, None] - t) ** 2) / 2))


def closed_form(g=GROUP, day=DAY, y=Y):
    cross = k(NEW_GROUP, NEW_DAY, g, day)
    weights = np.linalg.solve(k(g, day, g, day) + 0.1 * np.eye(len(y)), cross.T).T
    return weights @ y, k(NEW_GROUP, NEW_DAY, NEW_GROUP, NEW_DAY) - weights @ cross.T


def assert_predicts(posterior, X, expected, tol=1e-9):
    found = jk.predict(posterior, X, full_covariance=True)
    assert_allclose(found.mean, expected[0], atol=tol)
    assert_allclose(found.covariance, expected[1], atol=tol)


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_any_labels_name_groups_and_each_unseen_one_is_a_new_group(labels, tmp_path):
    posterior = jk.condition(jk.GP(KERNEL, noise_variance=0.1), table(labels, GROUP, DAY), Y)
    jk.save(tmp_path / "p.jk", jax.jit(lambda p: p)(posterior))
    assert_predicts(jk.load(tmp_path / "p.jk"), table(labels, NEW_GROUP, NEW_DAY), closed_form())


@pytest.mark.parametrize(
    "kind",
    [
        lambda X: X.astype({"g": "category"}),
        lambda X: X.astype({"g": pd.CategoricalDtype(sorted(set(X.g)), ordered=True)}),
        lambda X: pl.DataFrame({"day": X.day.tolist(), "g": X.g.tolist()}),
    ],
    ids=["category", "ordered", "polars"],
)
@pytest.mark.parametrize("labels", ["integers", "text"])
def test_the_dtype_of_the_labels_does_not_matter(kind, labels):
    X, new = (table(LABELS[labels], *rows) for rows in [(GROUP, DAY), (NEW_GROUP, NEW_DAY)])
    posterior = jk.condition(jk.GP(KERNEL, noise_variance=0.1), kind(X), Y)
    assert_predicts(posterior, kind(new), closed_form())
    assert_predicts(posterior, new, closed_form())


@pytest.mark.parametrize("labels", ["integers", "text"])
def test_by_position_the_inner_kernel_counts_the_other_columns(labels):
    def rows(groups, days):
        return [[LABELS[labels][g], day] for g, day in zip(groups, days.tolist(), strict=True)]

    kernel = jk.Grouped(jk.Constant(2.0) + jk.Columns(jk.RBF(1.0), [0]), 0)
    posterior = jk.condition(jk.GP(kernel, noise_variance=0.1), rows(GROUP, DAY), Y)
    assert_predicts(posterior, rows(NEW_GROUP, NEW_DAY), closed_form())


@pytest.mark.parametrize("labels", ["integers", "text", "integers past float64"])
def test_update_remembers_the_groups_that_it_adds(labels):
    labels = LABELS[labels]
    posterior = jk.condition(jk.GP(KERNEL, noise_variance=0.1), table(labels, GROUP, DAY), Y)
    for group in 4, 3:
        posterior = jk.update(posterior, table(labels, [group], [0.4]), [group])
    expected = closed_form(np.r_[GROUP, 4, 3], np.r_[DAY, 0.4, 0.4], np.r_[Y, 4, 3])
    assert_predicts(posterior, table(labels, NEW_GROUP, NEW_DAY), expected)


def test_a_model_that_has_seen_other_labels_reads_the_new_ones():
    model = jk.GP(KERNEL, noise_variance=0.1)
    for labels in "integers", "text", "integers past float64", "integers":
        posterior = jk.condition(model, table(LABELS[labels], GROUP, DAY), Y)
        assert_predicts(posterior, table(LABELS[labels], NEW_GROUP, NEW_DAY), closed_form())
        model = posterior.model


@pytest.mark.slow
@pytest.mark.parametrize("method", ["Iterative", "Sparse", "Vecchia"])
def test_every_method_that_takes_any_kernel_takes_groups(method):
    X = table(LABELS["text"], GROUP, DAY)
    methods = {
        "Iterative": jk.Iterative(),
        "Sparse": jk.Sparse(X[::-1]),
        "Vecchia": jk.Vecchia(5, rank=0),
    }
    posterior = jk.condition(jk.GP(KERNEL, noise_variance=0.1, inference=methods[method]), X, Y)
    assert_predicts(posterior, table(LABELS["text"], NEW_GROUP, NEW_DAY), closed_form(), 1e-6)


@given(st.lists(st.text(max_size=2) | st.integers(-(2**63), 2**63), min_size=6, max_size=6))
def test_rows_are_correlated_only_if_their_labels_read_the_same(labels):
    text = np.array(list(map(repr, map(str, labels))))
    X = pd.DataFrame({"g": pd.Series(labels, dtype=object)})
    assert_allclose(jk.gram(jk.Grouped(jk.Constant(), "g"), X), text[:, None] == text)


def test_groups_nest():
    X = pd.DataFrame({"school": list("aabb"), "class": [1, 2, 1, 1]})
    K = jk.gram(jk.Grouped(jk.Grouped(jk.Constant(), "class"), "school"), X)
    assert_allclose(K, [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1], [0, 0, 1, 1]])


def test_labels_that_float32_merges_give_nan_under_jit():
    X = np.array([[2.0**24], [2.0**24 + 1]], np.float32)
    assert np.isnan(jax.jit(jk.gram)(jk.Grouped(jk.Constant(), 0), X)).all()


TEXT, NUMBERED = (table(LABELS[labels], GROUP, DAY) for labels in ("text", "integers"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.Grouped(jk.RBF(), ["a", "b"]), "one column"),
        (lambda: jk.gram(jk.Grouped(jk.RBF(), "h"), TEXT), "the column 'h'"),
        (lambda: jk.gram(jk.Grouped(jk.RBF(), 2), np.eye(2)), "the column 2"),
        (lambda: jk.gram(jk.Grouped(jk.RBF(), 0), GROUP), "only the column of labels"),
        (lambda: jk.gram(jk.Grouped(jk.Constant(), 0), GROUP + 2**60), "as text"),
        (lambda: jk.gram(KERNEL, TEXT.assign(g=TEXT.g.mask(DAY == 1))), "missing label at row 2"),
        (lambda: jk.gram(KERNEL + jk.RBF(), NUMBERED[["g", "day"]]), "labels of Grouped"),
        (
            lambda: jk.update(jk.condition(jk.GP(KERNEL), NUMBERED, Y), TEXT, Y),
            "held numbers there",
        ),
        (
            lambda: jk.predict(
                jk.condition(jk.GP(KERNEL, jk.Trend(["g"])), TEXT, Y), TEXT.assign(g="new")
            ),
            "not among",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()

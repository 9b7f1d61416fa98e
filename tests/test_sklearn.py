import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import datasets, decomposition, gaussian_process, kernel_ridge, svm
from sklearn.gaussian_process import kernels as sk
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxkern as jk
from jaxkern.sklearn import SVC, GPClassifier, GPRegressor, KernelPCA, KernelRidge

IRIS = datasets.load_iris(as_frame=True)
X, species = IRIS.data, IRIS.target_names[IRIS.target]
sizes, width = X.iloc[:, :3], X.iloc[:, 3]


@pytest.mark.release
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.filterwarnings("ignore::jaxkern.ConvergenceWarning", "ignore::jaxkern.JitterWarning")
@pytest.mark.parametrize("estimator", [GPRegressor, GPClassifier, KernelRidge, SVC, KernelPCA])
def test_scikit_learns_own_checks_pass(estimator):
    results = check_estimator(estimator(), on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_the_regressor_equals_scikit_learns_in_float64_even_with_64_bit_mode_off():
    with jax.enable_x64(False):
        ours = GPRegressor(jk.RBF(), mean=jk.ZeroMean(), noise_variance=0.1, optimize=False).fit(
            sizes, width
        )
        found = pickle.loads(pickle.dumps(ours)).predict(sizes, return_std=True)
    peer = gaussian_process.GaussianProcessRegressor(
        sk.RBF() + sk.WhiteKernel(0.1), alpha=0, optimizer=None
    )
    np.testing.assert_allclose(found, peer.fit(sizes, width).predict(sizes, return_std=True), 1e-9)


def test_the_classifiers_equal_scikit_learns_on_three_classes():
    peer = gaussian_process.GaussianProcessClassifier(sk.RBF(), optimizer=None).fit(X, species)
    ours = GPClassifier(jk.RBF(), optimize=False, inference=jk.Laplace()).fit(X, species)
    np.testing.assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=1e-3)
    peer, ours = svm.SVC(gamma=0.5, tol=1e-6).fit(X, species), SVC().fit(X, species)
    np.testing.assert_allclose(ours.decision_function(X), peer.decision_function(X), atol=1e-3)
    assert list(ours.predict(X)) == list(peer.predict(X))


def test_a_grid_search_over_a_pipeline_on_a_frame_scores_as_scikit_learns_does():
    def scores(pca, ridge, grid):
        pipeline = make_pipeline(StandardScaler(), pca, ridge).set_output(transform="pandas")
        return GridSearchCV(pipeline, grid, cv=3).fit(sizes, width).cv_results_["mean_test_score"]

    ours = scores(KernelPCA(), KernelRidge(), {"kernelridge__kernel__lengthscale": [0.5, 1]})
    pca, ridge = (
        decomposition.KernelPCA(2, kernel="rbf", gamma=0.5),
        kernel_ridge.KernelRidge(kernel="rbf"),
    )
    np.testing.assert_allclose(ours, scores(pca, ridge, {"kernelridge__gamma": [2, 0.5]}), 1e-6)


def test_fields_of_a_composite_kernel_can_be_set_and_wrong_ones_are_named():
    estimator = SVC(jk.RBF() + jk.Linear()).set_params(kernel__kernels__1__variance=3)
    assert estimator.kernel.kernels[1].variance == 3
    with pytest.raises(ValueError, match="'gamma'"):
        estimator.set_params(kernel__gamma=1)


@pytest.mark.parametrize("mean", [None, jk.ConstantMean([0.0, 0.0])])
def test_outputs_of_unlike_scale_are_each_fitted_in_their_own_units(mean):
    x = np.linspace(0, 10, 60)[:, None]
    Y = np.c_[1000 * np.sin(x / 2), 0.01 * np.sin(3 * x)]
    Y += [100, 0.001] * np.random.default_rng(0).normal(size=(60, 2))
    fitted = GPRegressor(mean=mean).fit(x, Y)
    (found, std), covariance = (
        fitted.predict(x, return_std=True),
        fitted.predict(x, return_cov=True)[1],
    )
    np.testing.assert_allclose(np.median(std, axis=0), [100, 0.001], rtol=0.25)
    np.testing.assert_allclose(np.diagonal(covariance).T, std**2)
    np.testing.assert_allclose(found[:, 1], GPRegressor().fit(x, Y[:, 1]).predict(x), atol=1e-5)


@pytest.mark.parametrize("Y", [np.c_[width], np.c_[width, 9 * width]])
def test_several_outputs_and_a_column_have_scikit_learns_shapes_and_values(Y):
    ours = GPRegressor(jk.RBF(), mean=jk.ZeroMean(), noise_variance=0.1, optimize=False)
    peer = gaussian_process.GaussianProcessRegressor(
        sk.RBF() + sk.WhiteKernel(0.1), alpha=0, optimizer=None
    )
    for option in ("return_std", "return_cov"):
        found = (each.fit(sizes, Y).predict(sizes[:4], **{option: True}) for each in (ours, peer))
        for own, expected in zip(*found, strict=True):
            np.testing.assert_allclose(own, expected, 1e-8, strict=True)


def test_a_search_reaches_the_fields_of_the_mean_and_the_inference():
    estimator = GPRegressor(inference=jk.Vecchia())
    estimator.set_params(mean__value=3, inference__neighbors=5)
    assert (estimator.mean.value, estimator.inference.neighbors) == (3, 5)
    assert (
        GPClassifier().set_params(inference__method=jk.StateSpace()).inference.method
        == jk.StateSpace()
    )


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_dates_and_text_are_read_by_name_as_fit_reads_them(frame):
    t, shop = np.arange(30), ["east", "west", "north"] * 10
    days = (np.datetime64("2024-01-01") + t.astype("m8[D]")).astype("M8[us]")
    y = np.sin(t / 4) + t % 3 + 0.05 * np.random.default_rng(0).normal(size=30)
    table, later = (
        frame({"day": days, "shop": shop}),
        frame({"shop": shop, "day": days.astype("M8[ns]")}),
    )
    gp = jk.GP(jk.kernel_for(table), jk.ConstantMean(y.mean()))
    direct, fitted = (
        jk.predict(jk.infer(gp, table, y), table, noisy=True),
        GPRegressor().fit(table, y),
    )
    np.testing.assert_allclose(fitted.predict(later, return_std=True)[1], direct.std, atol=1e-8)
    np.testing.assert_allclose(fitted.predict(later), expected := direct.mean, atol=1e-8)
    np.testing.assert_allclose(jk.predict(fitted.posterior_, later).mean, expected, atol=1e-8)
    assert fitted.score(later, y) > 0.99 and list(fitted.feature_names_in_) == ["day", "shop"]
    labels = GPClassifier(optimize=False).fit(table, y > 1)
    np.testing.assert_array_equal(labels.predict_proba(later), labels.predict_proba(table))
    with pytest.raises(ValueError, match="kernel_for"):
        SVC().fit(table, y > 1)


def test_the_regressor_covers_new_rows_with_more_columns_than_infer_takes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1080, 210))
    y = np.sin(X[:, 0]) + X[:, 1] + 0.3 * rng.normal(size=len(X))
    regressor = GPRegressor().fit(X[:80], y[:80])
    mean, std = regressor.predict(X[80:], return_std=True)
    assert 0.9 < np.mean(abs(mean - y[80:]) < 1.96 * std) < 0.995
    covariance = regressor.predict(X[80:83], return_cov=True)[1]
    np.testing.assert_allclose(covariance.diagonal(), std[:3] ** 2)
    np.testing.assert_allclose(jk.predict(regressor.posterior_, X[80:], noisy=True).std, std)


@pytest.mark.slow
def test_the_classifier_does_not_take_idle_columns_for_signal():
    rng = np.random.default_rng(3)
    X, labels = rng.normal(size=(560, 100)), rng.uniform(size=560) < 0.5
    chances = GPClassifier().fit(X[:60], labels[:60]).predict_proba(X[60:])
    assert -np.log(chances[np.arange(500), labels[60:].astype(int)]).mean() < np.log(2) + 0.08


def test_an_array_of_dates_is_days_in_any_resolution():
    days, y = np.arange(30).astype("M8[D]")[:, None], np.sin(np.arange(30) / 4)
    fitted, plain = (KernelRidge().fit(X, y) for X in (days.astype("M8[us]"), days.astype(int)))
    np.testing.assert_allclose(
        fitted.predict(days.astype("M8[ns]")), plain.predict(days.astype(int))
    )


@pytest.mark.release
@pytest.mark.heavy
def test_house_prices_are_predicted_as_well_as_by_gradient_boosting(dataset):
    ames = dataset("ames")
    X, y, test = ames.drop(columns=["Sale_Price", "test"]), np.log(ames.Sale_Price), ames.test == 1
    gp = jk.fit(jk.GP(jk.kernel_for(X[~test]), jk.ConstantMean()), ames[~test], y[~test]).model
    direct = jk.predict(jk.condition(gp, ames[~test], y[~test]), ames[test]).mean
    for found in (direct, GPRegressor().fit(X[~test], y[~test]).predict(X[test])):
        assert np.sqrt(np.mean((np.asarray(found) - y[test]) ** 2)) <= 0.166


def test_weights_act_as_scikit_learns_do():
    weights = np.arange(150) % 4 / 2
    ours, peer = KernelRidge(), kernel_ridge.KernelRidge(kernel="rbf", gamma=0.5)
    found = [each.fit(sizes, width, weights).predict(sizes) for each in (ours, peer)]
    np.testing.assert_allclose(*found, 1e-9)
    ours, peer = SVC(), svm.SVC(gamma=0.5, tol=1e-6)
    found = [each.fit(X, species, weights).decision_function(X) for each in (ours, peer)]
    np.testing.assert_allclose(*found, atol=1e-3)


@pytest.mark.parametrize("estimator", [GPRegressor, GPClassifier, KernelRidge, SVC, KernelPCA])
def test_masked_data_are_refused(estimator):
    masked = np.ma.masked_greater(X.to_numpy(), 7.5)
    for rows in (masked, list(masked)):
        with pytest.raises(ValueError, match="NaN"):
            estimator().fit(rows, IRIS.target)


def test_a_fitted_adapter_with_a_function_of_jaxs_can_be_pickled():
    fitted = GPRegressor(jk.Warped(jk.RBF(), jax.numpy.log), optimize=False).fit(sizes, width)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted)).predict(sizes), fitted.predict(sizes)
    )

"""Programs can be built for accelerators from this machine, and their arithmetic is right."""

import functools
import itertools
import re

import jax
import numpy as np
import optax
import pytest
from jax import export
from jax.sharding import Mesh

import jaxkern as jk
from jaxkern.runtime import programs
from tests.gp.test_likelihoods import Logistic
from tests.problems import assert_trees_close, cloud, plain_likelihood
from tests.solvers import KEY, SOLVERS, iterative

X, y = cloud(600, 1)


def model(scale, method=jk.Exact()):
    return jk.GP(jk.Matern32(scale), jk.ConstantMean(), 0.1, method)


def posterior(scale, method=jk.Exact()):
    return jk.condition(model(scale, method), X, y)


VERBS = {
    "likelihood": jax.value_and_grad(lambda s: jk.log_marginal_likelihood(model(s), X, y)),
    "fit": lambda s: jk.fit(model(s), X, y).losses,
    "fit by optax": lambda s: jk.fit(model(s), X, y, optimizer=optax.adam(0.1), steps=2).losses,
    "leave_one_out": lambda s: jk.leave_one_out(model(s), X, y).mean,
    "update": lambda s: jk.predict(jk.update(posterior(s), X[:2], y[:2]), X).interval(),
    "sample_functions": lambda s: jk.sample_functions(KEY, posterior(s), 1).evaluate(X),
    "seasons": lambda s: jk.log_marginal_likelihood(
        jk.GP(jk.Matern12(s) * jk.Periodic(), inference=jk.StateSpace()), X, y
    ),
    "outputs": jax.grad(
        lambda s: jk.log_marginal_likelihood(jk.MultiOutputGP(jk.RBF(s), 2), X, np.c_[y, -y])
    ),
    "labels": lambda s: jk.predict(jk.LatentGP(jk.RBF(s), jk.Poisson()), X, noisy=True).interval(),
    "diagnose": lambda s: jk.diagnose(model(s, jk.Iterative(throw=False)), X, y).value,
    "inducing points": lambda s: jk.select_inducing_points(jk.RBF(s), X, 5),
    "kernel_ridge": lambda s: jk.kernel_ridge(jk.RBF(s), X, y, 0.1, throw=False).integral(0, 1),
    "kernel_ridge_loo": lambda s: jk.kernel_ridge_loo(jk.RBF(s), X, y, [0.1, 1]),
    "kernel_pca": lambda s: jk.rkhs_norm(jk.kernel_pca(jk.RBF(s), X, 2)),
    "linear_ridge": lambda s: jk.linear_ridge(jk.polynomial_features(s * X, 2), y, 0.1),
    "gram_matvec": lambda s: jk.gram_matvec(jk.RBF(s), X, X, y),
    "suggest": lambda s: jk.bayesopt.suggest(KEY, X[:9], s * y[:9], [-9, 9]),
} | {
    name: lambda s, solve=solve: solve(s, starved=False, throw=False)
    for name, solve in SOLVERS.items()
    if name != "Vecchia"  # whose neighbours come from the host
}
# Built inside, so that its points have the precision of the test.
VERBS["Sparse"] = jax.grad(lambda s: jk.log_marginal_likelihood(model(s, jk.Sparse(X[:3])), X, y))


@pytest.fixture
def backend(monkeypatch):
    """Makes the choices that follow the default backend as for this one."""

    def become(platform):
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        monkeypatch.setattr(programs, "_jitted", functools.cache(programs._jitted.__wrapped__))

    return become


def beyond_float32(text):
    """The finite float64 constants of a lowered program that would overflow on a TPU."""
    found = []
    for values in re.findall(r"dense<([^>]*)> : tensor<(?:\d+x)*f64>", text):
        if values.startswith('"'):
            found += list(np.frombuffer(bytes.fromhex(values[3:-1])))
            continue
        for word in re.findall(r"[-+\w.]+", values):
            is_bits = word.startswith("0x")
            found.append(np.uint64(int(word, 16)).view(float) if is_bits else float(word))
    found = set(found) - {2.5599833278516383e305}  # which JAX's gammaln only compares with
    return {value for value in found if float(np.finfo(np.float32).max) < abs(value) < np.inf}


def cases():
    """Each program in one of a TPU's precisions, and for a release in all four forms."""
    for name in VERBS:
        for platform, dtype in itertools.product(("tpu", "cuda"), ("float32", "float64")):
            is_chosen = platform == "tpu" and (dtype == "float64" or name in IN_BOTH)
            mark = pytest.mark.slow if is_chosen else pytest.mark.release
            yield pytest.param(name, platform, dtype, marks=mark)


IN_BOTH = "likelihood", "fit", "labels", "Sparse", "StateSpace", "min_norm"


@pytest.mark.parametrize(("name", "platform", "dtype"), list(cases()))
def test_every_verb_and_solver_exports_with_no_callback(name, platform, dtype, backend):
    backend("gpu" if platform == "cuda" else platform)
    with jax.enable_x64(dtype == "float64"):
        program = jax.jit(lambda s: VERBS[name](s))
        text = export.export(program, platforms=[platform])(np.ones((), dtype)).mlir_module()
    assert not re.search(r"custom_call @\w*callback|stablehlo.(send|recv)", text)
    assert platform != "tpu" or not beyond_float32(text)


@pytest.mark.parametrize(
    "likelihood",
    [jk.NegativeBinomial(), jk.StudentT(), jk.Heteroscedastic(), Logistic(1.0)],
    ids=lambda likelihood: type(likelihood).__name__,
)
def test_a_likelihoods_constants_fit_a_tpus_float64(likelihood):
    def run(scale):
        gp = jk.LatentGP(jk.RBF(scale), likelihood, inference=jk.Variational())
        prediction = jk.predict(gp, X[:2], noisy=True)
        return prediction.interval(), prediction.log_density([1, 2])

    assert not beyond_float32(jax.jit(run).trace(1.0).lower(lowering_platforms=("tpu",)).as_text())


def test_the_constants_of_vecchia_and_of_padding_fit_a_tpus_float64():
    assert beyond_float32(jax.jit(lambda s: s * 1e39).lower(1.0).as_text()) == {1e39}
    traced = jax.jit(SOLVERS["Vecchia"], static_argnums=(1, 2)).trace(1.0, False, False)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()  # the same arithmetic
    assert not beyond_float32(text)
    padded = jk.condition(model(1.0), X[:9], y[:9])._state._padded(32)
    assert np.max(padded.upper) ** 2 < np.finfo(np.float32).max


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "rows", "exports"),
    [(jk.Exact(), 256, True), (jk.Exact(), 257, False), (jk.Vecchia(2, rank=0), 9, False)],
)
def test_only_a_host_callback_stops_an_export_for_a_cpu(method, rows, exports):
    program = jax.jit(lambda s: jk.log_marginal_likelihood(model(s, method), X[:rows], y[:rows]))
    if not exports:
        with pytest.raises((NotImplementedError, ValueError), match="callback"):
            export.export(program, platforms=["cpu"])(1.0)
        return
    found = export.export(program, platforms=["cpu"])(1.0).call(1.0)
    assert_trees_close(found, plain_likelihood(model(1.0), X[:rows], y[:rows]))


@pytest.mark.slow
def test_a_large_posterior_and_its_predictions_export_for_a_cpu():
    rows = np.linspace(0, 10, 1100)

    def variances(scale):
        return jk.predict(jk.condition(model(scale), rows, np.sin(rows)), rows).variance

    K = np.asarray(jk.gram(jk.Matern32(), rows))
    expected = np.diag(0.1 * np.linalg.solve(K + 0.1 * np.eye(1100), K))
    np.testing.assert_allclose(variances(1.0), expected, 1e-9)
    found = export.export(jax.jit(variances), platforms=["cpu"])(1.0).call(1.0)
    np.testing.assert_allclose(found, expected, 1e-9)


def test_nothing_is_raised_from_inside_a_tpu_or_a_mesh():
    def text(platform, mesh):
        traced = jax.jit(lambda s: iterative(s, True, throw=True, mesh=mesh)[:2]).trace(
            np.float32(1)
        )
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert "callback" in text("cpu", None)
    assert "callback" not in text("tpu", None) + text("cpu", Mesh(jax.devices(), ("rows",)))


@pytest.mark.slow
def test_an_accelerators_arithmetic_gives_the_cpus_answers(request):
    def answers(scale):
        found = []
        for method in (jk.Exact(), jk.StateSpace()):
            value = jax.value_and_grad(jk.log_marginal_likelihood)(model(scale, method), X, y)
            found.append((value, jk.predict(posterior(scale, method), X[:3] + 0.1)))
        return found

    on_cpu = jax.jit(lambda s: answers(s))(1.0)
    request.getfixturevalue("accelerator")
    assert_trees_close(jax.jit(lambda s: answers(s))(1.0), on_cpu, 1e-8)


@pytest.mark.slow
def test_an_accelerators_sizes_give_the_cpus_answers(request, monkeypatch):
    rows, labels = cloud(1100, 5)

    def answers():
        gp = jk.GP(jk.RBF(2.0), noise_variance=0.1, inference=jk.Sparse(rows[:9]))
        f = jk.svm(gp.kernel, rows, labels > 0, tol=1e-8).value
        return jk.log_marginal_likelihood(gp, rows, labels), jk.evaluate(f, rows)

    on_cpu = answers()
    request.getfixturevalue("accelerator")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_trees_close(answers(), on_cpu, 1e-6)

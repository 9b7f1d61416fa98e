"""Programs can be built for accelerators from this machine, and their arithmetic is right."""

import re

import jax
import numpy as np
import optax
import pytest
from jax import export
from jax.sharding import Mesh

import jaxkern as jk
from tests.problems import assert_trees_close, cloud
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


@pytest.mark.parametrize("name", VERBS)
@pytest.mark.parametrize(
    ("platform", "dtype"),
    [
        pytest.param("tpu", "float32", marks=pytest.mark.slow),
        pytest.param("cuda", "float64", marks=pytest.mark.release),
    ],
)
def test_every_verb_and_solver_exports_with_no_callback(name, platform, dtype):
    with jax.enable_x64(dtype == "float64"):
        exported = export.export(jax.jit(VERBS[name]), platforms=[platform])(np.ones((), dtype))
    assert not re.search(r"custom_call @\w*callback|stablehlo.(send|recv)", exported.mlir_module())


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

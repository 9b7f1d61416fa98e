"""Regret and time of `bayesopt` in batches, under constraints and on a mixed space.

BoTorch gets the same starting points, and runs as its tutorials have it: `SingleTaskGP` with
normalised inputs, `fit_gpytorch_mll`, `qLogNoisyExpectedImprovement` and `optimize_acqf` with 10
restarts from 512 samples. Optuna runs its `GPSampler`, and there each side starts its own way.
"""

import argparse
import functools
import time
import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import qmc

from benchmarks.bayesopt import hartmann6
from benchmarks.harness import isolated, report


def gramacy(x):
    """The toy problem of Gramacy et al. (2016)."""
    wave = x[0] + 2 * x[1] + 0.5 * np.sin(2 * np.pi * (x[0] ** 2 - 2 * x[1])) - 1.5
    return x[0] + x[1], [wave, 1.5 - x[0] ** 2 - x[1] ** 2]


@functools.cache
def _digits():
    from sklearn.datasets import load_digits

    X, y = load_digits(return_X_y=True)
    return X[:900] / 16, y[:900]


def svc(point):
    """The error of three-fold cross-validation on 900 of scikit-learn's digits."""
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    return 1 - cross_val_score(SVC(**point), *_digits(), cv=3).mean()


# Each variable's kind and arguments, and whether it is searched in logarithms.
SVC_SPACE = {
    "kernel": ("Choice", [["rbf", "poly", "sigmoid"]], {}),
    "C": ("Real", [1e-3, 1e3], {"log": True}),
    "gamma": ("Real", [1e-5, 10], {"log": True}),
    "degree": ("Integer", [1, 5], {}),
    "coef0": ("Real", [-1, 1], {}),
}


class Problem(NamedTuple):
    f: Any
    d: int | None  # of the unit cube; None for SVC_SPACE
    minimum: float
    count: int
    peer: str
    batch_size: int = 1
    n_constraints: int = 0


PROBLEMS = {
    "batches": Problem(hartmann6, 6, -3.322368011, 62, "botorch", batch_size=4),
    "constrained": Problem(gramacy, 2, 0.599788052, 40, "botorch", n_constraints=2),
    "svc": Problem(svc, None, 0.0, 40, "optuna"),  # so its regret is the error itself
}


def row(found):
    """A value, and any constraints after it."""
    return np.hstack(found if isinstance(found, tuple) else [found])


def search_jaxkern(seed, problem, X, Y):
    import jax

    import jaxkern as jk

    jax.config.update("jax_enable_x64", True)
    key = jax.random.key(seed)
    if problem.d is None:
        variables = SVC_SPACE.items()
        space = {name: getattr(jk.bayesopt, kind)(*a, **log) for name, (kind, a, log) in variables}
        jk.bayesopt.minimize(key, problem.f, space, problem.count, progress=False)
        return
    box, q = [[0, 1]] * problem.d, problem.batch_size
    while len(X) < problem.count:
        new = jk.bayesopt.suggest(key, X, Y[:, 0], box, batch_size=q, constraints=Y[:, 1:])
        X, Y = np.vstack([X, new]), np.vstack([Y, *(row(problem.f(x)) for x in new)])


def search_botorch(seed, problem, X, Y):
    import torch
    from botorch.acquisition import LinearMCObjective, qLogNoisyExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    # BoTorch maximises, and its constraints hold where they are negative.
    X, Y, d, c = torch.tensor(X), -torch.tensor(Y), problem.d, problem.n_constraints
    box, options = torch.tensor([[0.0] * d, [1.0] * d]).double(), {}
    if c:
        options["objective"] = LinearMCObjective(torch.eye(1 + c).double()[0])
        options["constraints"] = [lambda Z, i=i: Z[..., i] for i in range(1, 1 + c)]
    while len(X) < problem.count:
        model = SingleTaskGP(X, Y, input_transform=Normalize(d, bounds=box))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        acquisition = qLogNoisyExpectedImprovement(model, X, **options)
        new = optimize_acqf(
            acquisition, box, q=problem.batch_size, num_restarts=10, raw_samples=512
        )[0]
        values = np.array([row(problem.f(x)) for x in new.numpy()])
        X, Y = torch.cat([X, new]), torch.cat([Y, -torch.tensor(values)])


def search_optuna(seed, problem, X, Y):
    import optuna

    def objective(trial):
        ask = {
            "Real": trial.suggest_float,
            "Integer": trial.suggest_int,
            "Choice": trial.suggest_categorical,
        }
        variables = SVC_SPACE.items()
        return problem.f({name: ask[kind](name, *a, **log) for name, (kind, a, log) in variables})

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed))
    study.optimize(objective, n_trials=problem.count)


LIBRARIES = {"jaxkern": search_jaxkern, "botorch": search_botorch, "optuna": search_optuna}


def one_search(library, name, seed):
    """The regret of the best feasible point, and the mean seconds of a step, without f's own."""
    problem, rows, spent, X = PROBLEMS[name], [], [], []

    def recorded(x):
        began = time.perf_counter()
        found = problem.f(x)
        rows.append(row(found))
        spent.append(time.perf_counter() - began)
        return found

    if problem.d is not None:
        X = qmc.Sobol(problem.d, rng=seed).random(32)[: 2 * problem.d + 2]
    for x in X:
        recorded(x)
    began = time.perf_counter()
    LIBRARIES[library](seed, problem._replace(f=recorded), X, np.array(rows))
    seconds, Y = time.perf_counter() - began - sum(spent[len(X) :]), np.array(rows)
    assert len(Y) == problem.count
    best = Y[:, 0].min(where=(Y[:, 1:] >= 0).all(axis=1), initial=np.inf)
    return best - problem.minimum, seconds * problem.batch_size / (len(Y) - len(X))


def run(library, name, seeds):
    """Regret over the seeds, and the mean time of a step in all searches but the first."""
    regrets, seconds = np.array([one_search(library, name, seed) for seed in range(seeds)]).T
    quartiles = np.quantile(regrets, [0.5, 0.25, 0.75])
    result = dict(zip(["median regret", "25%", "75%"], quartiles, strict=True))
    return result | {"seconds": np.mean(seconds[1:] if seeds > 1 else seconds)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    for name in options.problems:
        problem = PROBLEMS[name]
        results = {
            library: isolated(run, library, name, options.seeds)
            for library in ("jaxkern", problem.peer)
        }
        report(f"{name}, {problem.count} evaluations, {options.seeds} seeds", results)

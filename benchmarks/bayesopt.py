"""Regret and time of `bayesopt.minimize` beside BoTorch's defaults, from the same starting points.

BoTorch runs as its introduction has it: `SingleTaskGP` with normalised inputs, `fit_gpytorch_mll`,
`LogExpectedImprovement` and `optimize_acqf` with 10 restarts from 512 samples.
"""

import argparse
import time
import warnings

import numpy as np
from scipy.stats import qmc

from benchmarks.harness import isolated, report

_WEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
_RATES = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def branin(x):
    valley = x[1] - 5.1 / (4 * np.pi**2) * x[0] ** 2 + 5 / np.pi * x[0] - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x[0]) + 10


def hartmann6(x):
    return -_WEIGHTS @ np.exp(-np.sum(_RATES * (x - _CENTRES) ** 2, axis=1))


def camel(x):
    a, b = x
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + 4 * (b**2 - 1) * b**2


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def ackley(x):
    bowl, ripples = np.sqrt(np.mean(x**2)), np.mean(np.cos(2 * np.pi * x))
    return 20 + np.e - 20 * np.exp(-0.2 * bowl) - np.exp(ripples)


def styblinski_tang(x):
    return np.sum(x**4 - 16 * x**2 + 5 * x) / 2


# The function, its bounds, its minimum and the number of evaluations.
PROBLEMS = {
    "branin": (branin, [[-5, 10], [0, 15]], 5 / (4 * np.pi), 30),
    "hartmann6": (hartmann6, [[0, 1]] * 6, -3.322368011, 60),
    "camel": (camel, [[-3, 3], [-2, 2]], -1.031628453, 30),
    "rosenbrock3": (rosenbrock, [[-2, 2]] * 3, 0.0, 30),
    "ackley3": (ackley, [[-5, 10]] * 3, 0.0, 30),
    "styblinski3": (styblinski_tang, [[-5, 5]] * 3, -39.166165704 * 3, 30),
}


def search_jaxkern(seed, f, bounds, count, X, y):
    import jax

    import jaxkern as jk

    jax.config.update("jax_enable_x64", True)
    jk.bayesopt.minimize(jax.random.key(seed), f, bounds, count, X=X, y=y, progress=False)


def search_alone(seed, f, bounds, count, X, y):
    """jaxkern, from starting points of its own."""
    search_jaxkern(seed, f, bounds, count, None, None)


def search_botorch(seed, f, bounds, count, X, y):
    import torch
    from botorch.acquisition import LogExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    X, gains, box = torch.tensor(X), -torch.tensor(y)[:, None], torch.tensor(bounds.T)
    while len(X) < count:
        model = SingleTaskGP(X, gains, input_transform=Normalize(len(bounds), bounds=box))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        acquisition = LogExpectedImprovement(model, best_f=gains.max())
        x = optimize_acqf(acquisition, box, q=1, num_restarts=10, raw_samples=512)[0]
        X, gains = torch.cat([X, x]), torch.cat([gains, torch.tensor([[-f(x[0].numpy())]])])


LIBRARIES = {"jaxkern": search_jaxkern, "alone": search_alone, "botorch": search_botorch}


def run(library, problem, seeds):
    """Regret over the seeds, and the mean time of a step in all searches but the first."""
    f, bounds, minimum, count = PROBLEMS[problem]
    bounds, d = np.array(bounds, float), len(bounds)
    regrets, seconds = [], []
    for seed in range(seeds):
        X = qmc.scale(qmc.Sobol(d, rng=seed).random(32)[: 2 * d + 2], *bounds.T)
        values = [f(x) for x in X]

        def recorded(x, values=values):
            values.append(f(x))
            return values[-1]

        began = time.perf_counter()
        LIBRARIES[library](seed, recorded, bounds, count, X, np.array(values))
        seconds.append(time.perf_counter() - began)
        regrets.append(min(values[-count:]) - minimum)
    quartiles = np.quantile(regrets, [0.5, 0.25, 0.75])
    result = dict(zip(["median regret", "25%", "75%"], quartiles, strict=True))
    step = np.mean(seconds[1:] or seconds) / (count - len(X))
    return result | {"seconds": step, "first search": seconds[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=["branin", "hartmann6"])
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    for problem in options.problems:
        results = {name: isolated(run, name, problem, options.seeds) for name in options.libraries}
        report(f"{problem}, {PROBLEMS[problem][3]} evaluations, {options.seeds} seeds", results)

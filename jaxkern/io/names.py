"""The table of saved names: the only classes that a file can hold, and how they have changed.

A name and its fields are part of the format, so a class may move or be renamed, but its name here
stays.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxkern.data.schema import Schema
from jaxkern.fitting.api import FitResult
from jaxkern.fitting.summary import Summary
from jaxkern.function import KernelFunction
from jaxkern.gp.inference.approximate.laplace import AtMode, Laplace
from jaxkern.gp.inference.approximate.variational import Bounded, Independent, Variational
from jaxkern.gp.inference.exact import Exact, Factorised
from jaxkern.gp.inference.iterative.method import Iterative, Solved
from jaxkern.gp.inference.kronecker import Decomposed
from jaxkern.gp.inference.sparse.method import Induced, Sparse
from jaxkern.gp.inference.state_space import Smoothed, StateSpace, Swept
from jaxkern.gp.inference.vecchia.method import Neighboured, Vecchia
from jaxkern.gp.latent import LatentGP, Stacked
from jaxkern.gp.multi_output import MultiOutputGP
from jaxkern.gp.posterior import Posterior
from jaxkern.gp.regression import GP
from jaxkern.gp.tools.diagnostics import Diagnostics
from jaxkern.gp.tools.pathwise import FunctionDraws
from jaxkern.gp.trend import Coefficients
from jaxkern.host import int32
from jaxkern.kernels.algebra import Exponentiated, Power, Product, Scaled, Sum
from jaxkern.kernels.arc_cosine import ArcCosine
from jaxkern.kernels.brownian import Brownian
from jaxkern.kernels.convolutional import Convolutional
from jaxkern.kernels.derived.waves import Plane, Waves
from jaxkern.kernels.discrete.categorical import Categorical
from jaxkern.kernels.discrete.coregional import Coregional
from jaxkern.kernels.discrete.graph import GraphDiffusion, GraphMatern
from jaxkern.kernels.discrete.text import Spectrum
from jaxkern.kernels.dot_product import Constant, Linear, Polynomial
from jaxkern.kernels.encoded.functionals import Observations
from jaxkern.kernels.encoded.observed import Observed
from jaxkern.kernels.encoded.outputs import Outputs
from jaxkern.kernels.spatial.geographic import Geographic
from jaxkern.kernels.spatial.matern import Matern
from jaxkern.kernels.spatial.spherical import Spherical
from jaxkern.kernels.spectral_mixture import SpectralMixture
from jaxkern.kernels.stationary import (
    RBF,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
)
from jaxkern.kernels.wrappers import Columns, FunctionKernel, Warped
from jaxkern.likelihoods.base import Density, DiscretePrediction, NoisyPrediction
from jaxkern.likelihoods.bernoulli import Bernoulli
from jaxkern.likelihoods.heteroscedastic import Heteroscedastic
from jaxkern.likelihoods.poisson import NegativeBinomial, Poisson
from jaxkern.likelihoods.softmax import Softmax
from jaxkern.likelihoods.student_t import StudentT
from jaxkern.means import ConstantMean, FittedTrend, LinearMean, Silenced, Trend, ZeroMean
from jaxkern.numerics.markov import MaternProcess
from jaxkern.numerics.status import CONVERGED, OUT_OF_STEPS, Report
from jaxkern.prediction import Prediction
from jaxkern.rkhs.solution import Solution

FORMAT = 2

CLASSES: dict[str, type] = {
    # Kernels
    "ArcCosine": ArcCosine,
    "Brownian": Brownian,
    "Categorical": Categorical,
    "Columns": Columns,
    "Constant": Constant,
    "Convolutional": Convolutional,
    "Coregional": Coregional,
    "Exponentiated": Exponentiated,
    "FunctionKernel": FunctionKernel,
    "Geographic": Geographic,
    "GraphDiffusion": GraphDiffusion,
    "GraphMatern": GraphMatern,
    "Linear": Linear,
    "Matern": Matern,
    "Matern12": Matern12,
    "Matern32": Matern32,
    "Matern52": Matern52,
    "Periodic": Periodic,
    "Polynomial": Polynomial,
    "Power": Power,
    "Product": Product,
    "RBF": RBF,
    "RationalQuadratic": RationalQuadratic,
    "Scaled": Scaled,
    "SpectralMixture": SpectralMixture,
    "Spectrum": Spectrum,
    "Spherical": Spherical,
    "Sum": Sum,
    "Warped": Warped,
    # Models and their parts
    "Bernoulli": Bernoulli,
    "ConstantMean": ConstantMean,
    "Exact": Exact,
    "GP": GP,
    "Heteroscedastic": Heteroscedastic,
    "Iterative": Iterative,
    "Laplace": Laplace,
    "LatentGP": LatentGP,
    "LinearMean": LinearMean,
    "MultiOutputGP": MultiOutputGP,
    "NegativeBinomial": NegativeBinomial,
    "Observations": Observations,
    "Poisson": Poisson,
    "Softmax": Softmax,
    "Sparse": Sparse,
    "StateSpace": StateSpace,
    "StudentT": StudentT,
    "Trend": Trend,
    "Variational": Variational,
    "Vecchia": Vecchia,
    "ZeroMean": ZeroMean,
    # Results
    "Density": Density,
    "Diagnostics": Diagnostics,
    "DiscretePrediction": DiscretePrediction,
    "FitResult": FitResult,
    "FunctionDraws": FunctionDraws,
    "KernelFunction": KernelFunction,
    "NoisyPrediction": NoisyPrediction,
    "Posterior": Posterior,
    "Prediction": Prediction,
    "Solution": Solution,
    "Summary": Summary,
    # What results hold
    "AtMode": AtMode,
    "Bounded": Bounded,
    "Coefficients": Coefficients,
    "Decomposed": Decomposed,
    "Factorised": Factorised,
    "FittedTrend": FittedTrend,
    "Independent": Independent,
    "Induced": Induced,
    "MaternProcess": MaternProcess,
    "Neighboured": Neighboured,
    "Observed": Observed,
    "Outputs": Outputs,
    "Plane": Plane,
    "Report": Report,
    "Silenced": Silenced,
    "Smoothed": Smoothed,
    "Solved": Solved,
    "Stacked": Stacked,
    "Swept": Swept,
    "Waves": Waves,
}
NAMES = {cls: name for name, cls in CLASSES.items()}

# For each format, the names that mean another class from the next format on, with their new names.
RENAMED: dict[int, dict[str, str]] = {1: {"Laplace": "AtMode"}}

_OF_RESULTS: Any = {"_traces": lambda old: None, "_schema": lambda old: Schema(())}

# The fields that a class has gained, each as a function of the fields in an older file.
GAINED: dict[str, dict[str, Callable[[dict[str, Any]], Any]]] = {
    "FitResult": {
        "_value": lambda old: -old["losses"].min(-1),
        "_measure": lambda old: "objective",
    },
    "FunctionDraws": _OF_RESULTS,
    "Iterative": {"cache": lambda old: None},
    "KernelFunction": _OF_RESULTS,
    "LatentGP": {"inference": lambda old: Laplace()},
    "Posterior": _OF_RESULTS | {"_slots": lambda old: (), "_trend": lambda old: None},
    "Solution": {"violation": lambda old: None, "multipliers": lambda old: None},
    "Solved": {"factor": lambda old: None},
    "StateSpace": {"harmonics": lambda old: StateSpace().harmonics, "tol": lambda old: None},
    "Report": {"status": lambda old: jnp.where(old["converged"], CONVERGED, int32(OUT_OF_STEPS))},
}

# The fields that older files have, and whose meaning has passed to a gained one.
RETIRED: dict[str, set[str]] = {"Report": {"converged"}}


def current(name: str, fields: dict[str, Any], version: int) -> tuple[type, dict[str, Any]]:
    """Today's class and fields, for an object that was saved in an earlier or equal format."""
    for step in range(version, FORMAT):
        name = RENAMED.get(step, {}).get(name, name)
    gained = {
        key: value(fields) for key, value in GAINED.get(name, {}).items() if key not in fields
    }
    kept = {key: value for key, value in fields.items() if key not in RETIRED.get(name, ())}
    return CLASSES[name], kept | gained

"""The table of saved names: the only classes that a file can hold, and how they have changed.

A name and its fields are part of the format, so a class may move or be renamed, but its name here
stays.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxkern.core.frames import Schema
from jaxkern.fitting.fit import FitResult
from jaxkern.fitting.summary import Summary
from jaxkern.function import KernelFunction
from jaxkern.gp.latent import LatentGP, Stacked
from jaxkern.gp.mixture import Mixture
from jaxkern.gp.multi_output import MultiOutputGP
from jaxkern.gp.pathwise import FunctionDraws
from jaxkern.gp.posterior import Posterior
from jaxkern.gp.regression import GP
from jaxkern.gp.tools import Diagnostics
from jaxkern.inference.centred import Centred
from jaxkern.inference.exact import Exact, Factorised
from jaxkern.inference.iterative.method import Iterative, Solved
from jaxkern.inference.kronecker import Decomposed
from jaxkern.inference.panel.blocks import Blocks
from jaxkern.inference.panel.effects import Effects
from jaxkern.inference.panel.method import Basis, Panel, Pooled
from jaxkern.inference.sites.laplace import Laplace
from jaxkern.inference.sites.variational import Independent, Variational
from jaxkern.inference.sparse import Induced, Sparse
from jaxkern.inference.state_space.blockwise import Swept
from jaxkern.inference.state_space.method import StateSpace
from jaxkern.inference.state_space.stepwise import MaternProcess, Smoothed
from jaxkern.inference.trend import Coefficients
from jaxkern.inference.vecchia.method import Vecchia
from jaxkern.inference.vecchia.posterior import Neighboured
from jaxkern.kernels.algebra import Exponentiated, Power, Product, Scaled, Sum
from jaxkern.kernels.categorical import Categorical, Coregional
from jaxkern.kernels.convolutional import Convolutional
from jaxkern.kernels.dot_product import ArcCosine, Brownian, Constant, Linear, Polynomial
from jaxkern.kernels.graph import GraphDiffusion, GraphMatern
from jaxkern.kernels.grouped import Grouped
from jaxkern.kernels.matern import Matern
from jaxkern.kernels.spectra import Plane, Waves
from jaxkern.kernels.spectral_mixture import SpectralMixture
from jaxkern.kernels.stationary import (
    RBF,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    RationalQuadratic,
    Spherical,
)
from jaxkern.kernels.text import Spectrum
from jaxkern.kernels.wrappers import Columns, FunctionKernel, Geographic, Warped
from jaxkern.likelihoods.bounded import Beta, Gamma
from jaxkern.likelihoods.continuous import Heteroscedastic, Normal, StudentT
from jaxkern.likelihoods.counts import Binomial, NegativeBinomial, Poisson
from jaxkern.likelihoods.labels import Bernoulli, Ordinal, Softmax
from jaxkern.likelihoods.observed import Density, DiscretePrediction, NoisyPrediction
from jaxkern.likelihoods.pooled import MixedDensity, MixedObservations
from jaxkern.likelihoods.wrappers import Censored, ZeroInflated
from jaxkern.means import (
    ConstantMean,
    Covariates,
    FittedTrend,
    LinearMean,
    Silenced,
    Trend,
    ZeroMean,
)
from jaxkern.observe.functionals import Observations
from jaxkern.observe.kernels import Observed, Outputs
from jaxkern.prediction import MixedPrediction, Prediction
from jaxkern.rkhs.statement import Solution
from jaxkern.runtime.loops import int32
from jaxkern.runtime.status import CONVERGED, OUT_OF_STEPS, Report

FORMAT = 3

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
    "Grouped": Grouped,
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
    "Beta": Beta,
    "Binomial": Binomial,
    "Censored": Censored,
    "ConstantMean": ConstantMean,
    "Exact": Exact,
    "GP": GP,
    "Gamma": Gamma,
    "Heteroscedastic": Heteroscedastic,
    "Iterative": Iterative,
    "Laplace": Laplace,
    "LatentGP": LatentGP,
    "LinearMean": LinearMean,
    "MultiOutputGP": MultiOutputGP,
    "NegativeBinomial": NegativeBinomial,
    "Normal": Normal,
    "Observations": Observations,
    "Panel": Panel,
    "Ordinal": Ordinal,
    "Poisson": Poisson,
    "Softmax": Softmax,
    "Sparse": Sparse,
    "StateSpace": StateSpace,
    "StudentT": StudentT,
    "Trend": Trend,
    "Variational": Variational,
    "Vecchia": Vecchia,
    "ZeroInflated": ZeroInflated,
    "ZeroMean": ZeroMean,
    # Results
    "Density": Density,
    "Diagnostics": Diagnostics,
    "DiscretePrediction": DiscretePrediction,
    "FitResult": FitResult,
    "FunctionDraws": FunctionDraws,
    "KernelFunction": KernelFunction,
    "MixedDensity": MixedDensity,
    "MixedObservations": MixedObservations,
    "MixedPrediction": MixedPrediction,
    "Mixture": Mixture,
    "NoisyPrediction": NoisyPrediction,
    "Posterior": Posterior,
    "Prediction": Prediction,
    "Solution": Solution,
    "Summary": Summary,
    # What results hold
    "Blocks": Blocks,
    "Centred": Centred,
    "Coefficients": Coefficients,
    "Covariates": Covariates,
    "Decomposed": Decomposed,
    "Effects": Effects,
    "Factorised": Factorised,
    "FittedTrend": FittedTrend,
    "Independent": Independent,
    "Induced": Induced,
    "MaternProcess": MaternProcess,
    "Neighboured": Neighboured,
    "Observed": Observed,
    "Outputs": Outputs,
    "Plane": Plane,
    "Pooled": Pooled,
    "Report": Report,
    "SharedBasis": Basis,
    "Silenced": Silenced,
    "Smoothed": Smoothed,
    "Solved": Solved,
    "Stacked": Stacked,
    "Swept": Swept,
    "Waves": Waves,
}
NAMES = {cls: name for name, cls in CLASSES.items()}

# For each format, the names that mean another class from the next format on, with their new names.
RENAMED: dict[int, dict[str, str]] = {
    1: {"Laplace": "AtMode"},
    2: {"AtMode": "Factorised", "Bounded": "Induced"},
}

_UNNAMED: Any = {"_schema": lambda old: Schema()}
_NOTHING_GIVEN: Any = {"_given": lambda old: {}}
_OF_RESULTS: Any = {"_traces": lambda old: None, "_schema": lambda old: Schema(())}

# The fields that a class has gained, each as a function of the fields in an older file.
GAINED: dict[str, dict[str, Callable[[dict[str, Any]], Any]]] = {
    "Columns": {"_found": lambda old: ()},
    "Diagnostics": dict.fromkeys(
        ("likelihood_error", "mean_error", "neighbors", "rank"), lambda old: None
    ),
    "FitResult": {
        "_value": lambda old: -old["losses"].min(-1),
        "_measure": lambda old: "objective",
    },
    "FunctionDraws": _OF_RESULTS,
    "GP": _UNNAMED,
    "Induced": dict.fromkeys(("sums", "count"), lambda old: None),
    "Iterative": {"cache": lambda old: None},
    "KernelFunction": _OF_RESULTS,
    "Laplace": {"method": lambda old: Exact()},
    "LatentGP": _UNNAMED | {"inference": lambda old: Laplace()},
    "MultiOutputGP": _UNNAMED,
    "Observations": _UNNAMED,
    "Prediction": _UNNAMED,
    **dict.fromkeys(("NoisyPrediction", "DiscretePrediction"), _UNNAMED | _NOTHING_GIVEN),
    "Density": _NOTHING_GIVEN,
    "Neighboured": dict.fromkeys(("scales", "landmarks", "weights"), lambda old: None)
    | {"kept": lambda old: ()},
    "Posterior": _OF_RESULTS | {"_slots": lambda old: (), "_trend": lambda old: None},
    "Solution": dict.fromkeys(("violation", "multipliers", "quantities"), lambda old: None),
    "Solved": {"factor": lambda old: None},
    "Smoothed": {"column": lambda old: 0, "signed": lambda old: False},
    "Sparse": _UNNAMED,
    "StateSpace": {
        "harmonics": lambda old: None,
        "tol": lambda old: None,
        "_chosen": lambda old: (),
    },
    "Summary": dict.fromkeys(("_on_bounds", "_product_errors"), lambda old: None)
    | {"_products": lambda old: ()},
    "Variational": _UNNAMED | {"method": lambda old: Exact()},
    "Vecchia": {"rank": lambda old: 0, "_chosen": lambda old: (), "_held": lambda old: None},
    "Swept": {"column": lambda old: 0},
    "Report": {"status": lambda old: jnp.where(old["converged"], CONVERGED, int32(OUT_OF_STEPS))},
}

# The fields that older files have, and whose meaning has passed to a gained one.
RETIRED: dict[str, set[str]] = {"Report": {"converged"}} | dict.fromkeys(
    ("Factorised", "Independent", "Induced"), {"report", "throw"}
)


def current(name: str, fields: dict[str, Any], version: int) -> tuple[type, dict[str, Any]]:
    """Today's class and fields, for an object that was saved in an earlier or equal format."""
    for step in range(version, FORMAT):
        name = RENAMED.get(step, {}).get(name, name)
    gained = {
        key: value(fields) for key, value in GAINED.get(name, {}).items() if key not in fields
    }
    kept = {key: value for key, value in fields.items() if key not in RETIRED.get(name, ())}
    if "report" in fields.keys() - kept.keys():  # a failed search now shows in the jitter
        kept["jitter"] = jnp.where(fields["report"].converged, kept["jitter"], jnp.nan)
    return CLASSES[name], kept | gained

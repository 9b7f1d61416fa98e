"""Kernel methods and Gaussian processes in JAX."""

from jaxkern import bayesopt as bayesopt
from jaxkern import observe as observe
from jaxkern.core.errors import ConvergenceError, ConvergenceWarning, JitterWarning
from jaxkern.core.parameters import Scales, constrain, fixed, log_jacobian, positive, unconstrain
from jaxkern.covariance.matrices import gram, gram_diagonal, gram_matvec
from jaxkern.fitting.fit import FitResult, fit
from jaxkern.fitting.infer import infer
from jaxkern.fitting.summary import Summary, summary
from jaxkern.function import KernelFunction, evaluate, rkhs_norm
from jaxkern.gp.latent import LatentGP
from jaxkern.gp.mixture import Mixture
from jaxkern.gp.multi_output import MultiOutputGP
from jaxkern.gp.pathwise import FunctionDraws, sample_functions
from jaxkern.gp.posterior import Posterior
from jaxkern.gp.regression import GP
from jaxkern.gp.tools import Diagnostics, component, diagnose, update
from jaxkern.gp.verbs import condition, leave_one_out, log_marginal_likelihood, predict, sample
from jaxkern.inference.base import Conditioned, Evidence, Inference
from jaxkern.inference.exact import Exact
from jaxkern.inference.inducing import select_inducing_points, select_patches
from jaxkern.inference.iterative.method import Iterative
from jaxkern.inference.panel.method import Panel
from jaxkern.inference.sites.laplace import Laplace
from jaxkern.inference.sites.variational import Variational
from jaxkern.inference.sparse import Sparse
from jaxkern.inference.state_space.method import StateSpace
from jaxkern.inference.vecchia.method import Vecchia
from jaxkern.io.files import load, save
from jaxkern.kernels.algebra import Exponentiated, Power, Product, Scaled, Sum
from jaxkern.kernels.automatic import kernel_for
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.categorical import Categorical, Coregional
from jaxkern.kernels.convolutional import Convolutional
from jaxkern.kernels.dot_product import ArcCosine, Brownian, Constant, Linear, Polynomial
from jaxkern.kernels.graph import GraphDiffusion, GraphMatern
from jaxkern.kernels.grouped import Grouped
from jaxkern.kernels.matern import Matern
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
from jaxkern.kernels.text import Spectrum, encode_strings
from jaxkern.kernels.wrappers import Columns, FunctionKernel, Geographic, Warped
from jaxkern.likelihoods.base import Likelihood
from jaxkern.likelihoods.bounded import Beta, Gamma
from jaxkern.likelihoods.continuous import Heteroscedastic, Normal, StudentT
from jaxkern.likelihoods.counts import Binomial, NegativeBinomial, Poisson
from jaxkern.likelihoods.labels import Bernoulli, Ordinal, Softmax
from jaxkern.likelihoods.observed import DiscretePrediction, NoisyPrediction
from jaxkern.likelihoods.wrappers import Censored, ZeroInflated
from jaxkern.means import ConstantMean, LinearMean, Trend, ZeroMean
from jaxkern.prediction import MixedPrediction, Prediction
from jaxkern.rkhs.constrained import min_loss, min_norm
from jaxkern.rkhs.leave_out import kernel_ridge_loo
from jaxkern.rkhs.linear import linear_ridge, polynomial_features
from jaxkern.rkhs.pca import kernel_pca
from jaxkern.rkhs.residuals import least_squares
from jaxkern.rkhs.ridge import interpolate, kernel_ridge
from jaxkern.rkhs.risk import erm, quantile_regression
from jaxkern.rkhs.statement import Solution
from jaxkern.rkhs.svm import svm

__all__ = [
    "ArcCosine",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Censored",
    "Gamma",
    "Normal",
    "Ordinal",
    "ZeroInflated",
    "Brownian",
    "Categorical",
    "Columns",
    "Conditioned",
    "Constant",
    "ConstantMean",
    "ConvergenceError",
    "ConvergenceWarning",
    "Convolutional",
    "Coregional",
    "Diagnostics",
    "DiscretePrediction",
    "Evidence",
    "Exact",
    "Exponentiated",
    "FitResult",
    "FunctionDraws",
    "FunctionKernel",
    "GP",
    "Geographic",
    "GraphDiffusion",
    "GraphMatern",
    "Grouped",
    "Heteroscedastic",
    "Inference",
    "Iterative",
    "JitterWarning",
    "Kernel",
    "KernelFunction",
    "Laplace",
    "LatentGP",
    "Likelihood",
    "Linear",
    "LinearMean",
    "Matern",
    "Matern12",
    "Matern32",
    "Matern52",
    "MixedPrediction",
    "Mixture",
    "MultiOutputGP",
    "NegativeBinomial",
    "NoisyPrediction",
    "Panel",
    "Periodic",
    "Poisson",
    "Polynomial",
    "Posterior",
    "Power",
    "Prediction",
    "Product",
    "RBF",
    "RationalQuadratic",
    "Scaled",
    "Scales",
    "Softmax",
    "Solution",
    "Sparse",
    "SpectralMixture",
    "Spectrum",
    "Spherical",
    "StateSpace",
    "StudentT",
    "Sum",
    "Summary",
    "Trend",
    "Variational",
    "Vecchia",
    "Warped",
    "ZeroMean",
    "component",
    "condition",
    "constrain",
    "diagnose",
    "encode_strings",
    "erm",
    "evaluate",
    "fit",
    "fixed",
    "gram",
    "gram_diagonal",
    "gram_matvec",
    "infer",
    "interpolate",
    "kernel_for",
    "kernel_pca",
    "kernel_ridge",
    "kernel_ridge_loo",
    "least_squares",
    "leave_one_out",
    "linear_ridge",
    "load",
    "log_jacobian",
    "log_marginal_likelihood",
    "min_loss",
    "min_norm",
    "polynomial_features",
    "positive",
    "predict",
    "quantile_regression",
    "rkhs_norm",
    "sample",
    "sample_functions",
    "save",
    "select_inducing_points",
    "select_patches",
    "summary",
    "svm",
    "unconstrain",
    "update",
]

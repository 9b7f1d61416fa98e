"""Kernel methods and Gaussian processes in JAX."""

from jaxkern import bayesopt as bayesopt
from jaxkern import observe as observe
from jaxkern.covariance.matrices import gram, gram_diagonal, gram_matvec
from jaxkern.errors import ConvergenceError, ConvergenceWarning, JitterWarning
from jaxkern.fitting.api import FitResult, fit
from jaxkern.fitting.summary import Summary, summary
from jaxkern.function import KernelFunction, evaluate, rkhs_norm
from jaxkern.gp.inference import Conditioned, Evidence, Inference
from jaxkern.gp.inference.approximate.laplace import Laplace
from jaxkern.gp.inference.approximate.variational import Variational
from jaxkern.gp.inference.exact import Exact
from jaxkern.gp.inference.iterative.method import Iterative
from jaxkern.gp.inference.sparse.method import Sparse
from jaxkern.gp.inference.sparse.selection import select_inducing_points, select_patches
from jaxkern.gp.inference.state_space import StateSpace
from jaxkern.gp.inference.vecchia.method import Vecchia
from jaxkern.gp.latent import LatentGP
from jaxkern.gp.multi_output import MultiOutputGP
from jaxkern.gp.posterior import Posterior
from jaxkern.gp.regression import GP
from jaxkern.gp.tools.components import component
from jaxkern.gp.tools.diagnostics import Diagnostics, diagnose
from jaxkern.gp.tools.pathwise import FunctionDraws, sample_functions
from jaxkern.gp.tools.updating import update
from jaxkern.gp.verbs import condition, leave_one_out, log_marginal_likelihood, predict, sample
from jaxkern.io.files import load, save
from jaxkern.kernels.algebra import Exponentiated, Power, Product, Scaled, Sum
from jaxkern.kernels.arc_cosine import ArcCosine
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.brownian import Brownian
from jaxkern.kernels.convolutional import Convolutional
from jaxkern.kernels.discrete.categorical import Categorical
from jaxkern.kernels.discrete.coregional import Coregional
from jaxkern.kernels.discrete.graph import GraphDiffusion, GraphMatern
from jaxkern.kernels.discrete.text import Spectrum, encode_strings
from jaxkern.kernels.dot_product import Constant, Linear, Polynomial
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
from jaxkern.likelihoods.base import DiscretePrediction, Likelihood, NoisyPrediction
from jaxkern.likelihoods.bernoulli import Bernoulli
from jaxkern.likelihoods.heteroscedastic import Heteroscedastic
from jaxkern.likelihoods.poisson import NegativeBinomial, Poisson
from jaxkern.likelihoods.softmax import Softmax
from jaxkern.likelihoods.student_t import StudentT
from jaxkern.means import ConstantMean, LinearMean, Trend, ZeroMean
from jaxkern.parameters import Scales, constrain, fixed, log_jacobian, positive, unconstrain
from jaxkern.prediction import Prediction
from jaxkern.rkhs.constrained import min_loss, min_norm
from jaxkern.rkhs.estimators.classifier import svm
from jaxkern.rkhs.estimators.interpolation import interpolate
from jaxkern.rkhs.estimators.linear import linear_ridge, polynomial_features
from jaxkern.rkhs.estimators.pca import kernel_pca
from jaxkern.rkhs.estimators.quantiles import quantile_regression
from jaxkern.rkhs.estimators.ridge import kernel_ridge, kernel_ridge_loo
from jaxkern.rkhs.estimators.risk import erm
from jaxkern.rkhs.residuals import least_squares
from jaxkern.rkhs.solution import Solution

__all__ = [
    "ArcCosine",
    "Bernoulli",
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
    "MultiOutputGP",
    "NegativeBinomial",
    "NoisyPrediction",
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
    "interpolate",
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

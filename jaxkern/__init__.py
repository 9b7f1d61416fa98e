"""Kernel methods and Gaussian processes in JAX."""

import importlib
from typing import Any

_MODULES = {
    "errors": "ConvergenceError ConvergenceWarning JitterWarning",
    "parameters": "positive fixed constrain unconstrain log_jacobian",
    "kernels.base": "Kernel",
    "kernels.algebra": "Sum Product Scaled Exponentiated",
    "kernels.stationary": "RBF Matern12 Matern32 Matern52 RationalQuadratic Periodic",
    "kernels.dot_product": "Linear Constant Polynomial",
    "kernels.wrappers": "Columns Warped FunctionKernel",
    "kernels.matrices": "gram gram_diagonal gram_matvec",
    "kernels.graph": "GraphDiffusion GraphMatern",
    "kernels.text": "Spectrum encode_strings",
    "kernels.categorical": "Categorical",
    "kernels.spectral_mixture": "SpectralMixture",
    "kernels.arc_cosine": "ArcCosine",
    "kernels.brownian": "Brownian",
    "means": "ZeroMean ConstantMean LinearMean",
    "function": "KernelFunction evaluate rkhs_norm",
    "gp.regression": "GP",
    "gp.exact": "Exact",
    "gp.posterior": "Posterior",
    "gp.prediction": "Prediction",
    "gp.verbs": "log_marginal_likelihood condition predict sample leave_one_out",
    "gp.iterative": "Iterative diagnose",
    "gp.sparse": "Sparse select_inducing_points",
    "gp.state_space": "StateSpace",
    "gp.latent": "LatentGP",
    "gp.likelihoods": "Bernoulli Poisson",
    "gp.updating": "update",
    "gp.pathwise": "sample_functions",
    "gp.components": "component",
    "fitting.api": "fit FitResult",
    "rkhs.interpolation": "interpolate",
    "rkhs.linear": "linear_ridge polynomial_features",
    "rkhs.ridge": "kernel_ridge kernel_ridge_loo",
    "rkhs.risk": "erm",
    "rkhs.residuals": "least_squares",
    "rkhs.constrained": "min_norm",
    "rkhs.solution": "Solution",
    "rkhs.classifier": "svm",
    "rkhs.pca": "kernel_pca",
    "io": "save load",
}


def __getattr__(name: str) -> Any:
    if name in ("bayesopt", "plot"):
        return importlib.import_module(f"jaxkern.{name}")
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"jaxkern.{module}"), name)
    raise AttributeError(name)

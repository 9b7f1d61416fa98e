"""The likelihood and its gradient for gradient observations and for ten outputs, beside GPyTorch.

Both libraries must give the same value, and the same slopes in the log lengthscales.
"""

import sys

import numpy as np

from benchmarks.harness import isolated, measure, report

LENGTHSCALE, NOISE, OUTPUTS = np.linspace(1.5, 2.5, 5), 0.1, 10
W, KAPPA = np.linspace(0.5, 1.4, OUTPUTS)[:, None], np.linspace(0.2, 0.4, OUTPUTS)


def data(work):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300 if work == "gradients" else 1000, 5))
    f = np.sin(X).sum(axis=1, keepdims=True)
    Y = np.hstack([f, np.cos(X)]) if work == "gradients" else f * W.T
    return X, Y + NOISE**0.5 * rng.normal(size=Y.shape)


def ours(work):
    import equinox as eqx
    import jax

    import jaxkern as jk

    jax.config.update("jax_enable_x64", True)
    (X, y), kernel = data(work), jk.RBF(LENGTHSCALE)
    if work == "gradients":
        X, y = jk.observe.stack(X, jk.observe.gradients(X)), np.append(y[:, 0], y[:, 1:])
        gp = jk.GP(kernel, noise_variance=NOISE)
    else:
        B = jk.Coregional(
            OUTPUTS, variance=W[:, 0] ** 2 + KAPPA, loadings=W / KAPPA[:, None] ** 0.5
        )
        gp = jk.MultiOutputGP(kernel, OUTPUTS, noise_variance=NOISE)
        gp = eqx.tree_at(lambda gp: gp.outputs[0], gp, B)
    step = jax.jit(jax.value_and_grad(jk.log_marginal_likelihood))

    def run():
        value, slopes = step(gp, X, y)
        return np.append(value, slopes.kernel.lengthscale * LENGTHSCALE)

    return measure(run, 15)


def theirs(work):
    import gpytorch
    import torch

    torch.set_default_dtype(torch.float64)
    X, Y = map(torch.tensor, data(work))
    if work == "gradients":
        base = gpytorch.kernels.RBFKernelGrad(ard_num_dims=5)
        kernel = gpytorch.kernels.ScaleKernel(base)
        kernel.outputscale = 1.0
        gpytorch.settings.max_cholesky_size(10**6).__enter__()
    else:  # its defaults use the Kronecker structure, exactly
        base = gpytorch.kernels.RBFKernel(ard_num_dims=5)
        kernel = gpytorch.kernels.MultitaskKernel(base, OUTPUTS)
        kernel.task_covar_module.covar_factor.data = torch.tensor(W)
        kernel.task_covar_module.var = torch.tensor(KAPPA)
    base.lengthscale = torch.tensor(LENGTHSCALE)
    likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(Y.shape[1], has_task_noise=False)
    likelihood.noise = NOISE

    def run():
        kernel.zero_grad()
        prior = gpytorch.distributions.MultitaskMultivariateNormal(0 * Y, kernel(X))
        value = likelihood(prior).log_prob(Y)
        value.backward()
        raw = base.raw_lengthscale  # its value is a softplus of this
        slopes = raw.grad * base.lengthscale / raw.sigmoid()
        return np.append(value.item(), slopes.numpy(force=True))

    return measure(run, 15)


TITLES = {
    "gradients": "Values and gradients of 300 points in 5 dimensions",
    "outputs": f"1,000 rows of {OUTPUTS} outputs",
}

if __name__ == "__main__":
    for work in sys.argv[1:] or TITLES:
        results = {"jaxkern": isolated(ours, work), "GPyTorch": isolated(theirs, work)}
        report(TITLES[work], results, rtol=1e-6)

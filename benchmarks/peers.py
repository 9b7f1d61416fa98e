"""The same exact Gaussian process in each library, written as that library's users write it.

Each class has `gradient()`, the log marginal likelihood and its gradient in the logarithms of
the hyperparameters; `predictor(Q)`, a call that gives means and variances; and `fit()`, the
likelihood that the library's usual optimiser reaches. The model is Matern52 with a lengthscale
for each column, or with `co2=True` the four-part kernel of Rasmussen and Williams (5.4.3).
"""

import functools

import numpy as np

CO2_NOISE = 0.19**2


def _jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


class Library:
    def __init__(self, X, y, lengthscale=None, noise=CO2_NOISE, *, co2=False, constant=False):
        self.X, self.y, self.lengthscale, self.noise = X, y, lengthscale, noise
        self.co2, self.constant = co2, constant
        self.build()


class JaxLibrary(Library):
    """Subclasses give `self.raw`, `likelihood(raw, X, y)` and `ordered(gradient)`."""

    @functools.cached_property
    def compiled(self):
        jax = _jax()
        self.arrays = jax.device_put((self.X, self.y))
        return jax.jit(jax.value_and_grad(self.likelihood))

    def gradient(self):
        value, gradient = self.compiled(self.raw, *self.arrays)
        return np.hstack([value] if self.co2 else [value, *self.ordered(gradient)])


class Jaxkern(JaxLibrary):
    def build(self):
        _jax()
        import jaxkern as jk

        if self.co2:
            kernel = (
                jk.RBF(67, 66**2)
                + jk.RBF(90, 2.4**2) * jk.Periodic(1.3, 1, 1)
                + jk.RationalQuadratic(1.2, 0.66**2, 0.78)
                + jk.RBF(1.6 / 12, 0.18**2)
            )
        else:
            kernel = jk.Matern52(self.lengthscale)
        mean = jk.ConstantMean() if self.constant else jk.ZeroMean()
        self.jk, self.gp = jk, jk.GP(kernel, mean, self.noise)
        self.raw = jk.unconstrain(self.gp)

    def likelihood(self, raw, X, y):
        return self.jk.log_marginal_likelihood(self.jk.constrain(raw), X, y)

    def ordered(self, g):
        return g.kernel.lengthscale, g.kernel.variance, g.noise_variance

    def predictor(self, Q):
        posterior = self.jk.condition(self.gp, self.X, self.y)

        def run():
            prediction = self.jk.predict(posterior, Q)
            return np.stack([prediction.mean, prediction.variance])

        return run

    def fit(self):
        return -float(self.jk.fit(self.gp, self.X, self.y, progress=False).losses[-1])


class Tinygp(JaxLibrary):
    def build(self):
        _jax()
        import tinygp

        self.tinygp = tinygp
        co2 = [67, 66**2, 90, 2.4**2, 2 / 1.3**2, 1, 1.2, 0.66**2, 0.78, 1.6 / 12, 0.18**2]
        values = [*co2, self.noise] if self.co2 else [*self.lengthscale, 1, self.noise]
        self.raw = _jax().device_put(np.append(np.log(values), 0.0))

    def process(self, raw, X):
        k, p = self.tinygp.kernels, _jax().numpy.exp(raw[:-1])
        if self.co2:
            X, l2 = X[:, 0], k.L2Distance()
            kernel = (
                p[1] * k.ExpSquared(p[0])
                + p[3] * k.ExpSquared(p[2]) * k.ExpSineSquared(p[5], gamma=p[4])
                + p[7] * k.RationalQuadratic(p[6], distance=l2, alpha=p[8])
                + p[10] * k.ExpSquared(p[9])
            )
        else:
            X, kernel = X / p[:-2], p[-2] * k.Matern52(distance=k.L2Distance())
        mean = raw[-1] if self.constant else 0.0
        return self.tinygp.GaussianProcess(kernel, X, diag=p[-1], mean=mean)

    def likelihood(self, raw, X, y):
        return self.process(raw, X).log_probability(y)

    def ordered(self, g):
        return [np.asarray(g)[:-1]]

    def predictor(self, Q):
        @_jax().jit
        def run(raw, X, y, Q):
            return self.process(raw, X).predict(y, Q / self.lengthscale, return_var=True)

        return lambda: np.stack(run(self.raw, self.X, self.y, Q))

    def fit(self):
        from scipy.optimize import minimize

        def loss(raw):
            return tuple(-np.asarray(part) for part in self.compiled(raw, *self.arrays))

        return -minimize(loss, self.raw, jac=True, method="L-BFGS-B").fun


class GPJax(JaxLibrary):
    def build(self):
        jax = _jax()
        import gpjax

        self.gpjax, log = gpjax, np.log
        co2 = [67, 66**2, 90, 2.4**2, 1.3 / 2, 1, 1.2, 0.66**2, 0.78, 1.6 / 12, 0.18**2]
        values = [*co2, self.noise] if self.co2 else [*self.lengthscale, 1, self.noise]
        self.raw = jax.device_put(log(values))

    def posterior(self, raw):
        gpx, p = self.gpjax, _jax().numpy.exp(raw)
        k = gpx.kernels
        if self.co2:
            kernel = (
                k.RBF(lengthscale=p[0], variance=p[1])
                + k.RBF(lengthscale=p[2], variance=p[3]) * k.Periodic(lengthscale=p[4], period=p[5])
                + k.RationalQuadratic(lengthscale=p[6], variance=p[7], alpha=p[8])
                + k.RBF(lengthscale=p[9], variance=p[10])
            )
        else:
            kernel = k.Matern52(lengthscale=p[:-2], variance=p[-2])
        mean = gpx.mean_functions.Constant() if self.constant else gpx.mean_functions.Zero()
        # Values are compared without jitter. A whole fit keeps GPJax's default.
        jitter = {} if self.constant else {"jitter": 0.0}
        prior = gpx.gps.Prior(kernel=kernel, mean_function=mean, **jitter)
        return prior * gpx.likelihoods.Gaussian(obs_stddev=p[-1] ** 0.5)

    def likelihood(self, raw, X, y):
        data = self.gpjax.Dataset(X, y[:, None])
        return self.gpjax.objectives.conjugate_mll(self.posterior(raw), data)

    def ordered(self, g):
        return [g]

    def predictor(self, Q):
        data = self.gpjax.Dataset(self.X, self.y[:, None])
        posterior = self.posterior(self.raw).condition(data)

        @_jax().jit
        def run(posterior, Q):
            prediction = posterior(Q, covariance="diagonal")
            return prediction.mean, prediction.variance

        return lambda: np.stack(run(posterior, Q))

    def fit(self):
        gpx = self.gpjax
        _, losses = gpx.fit_scipy(
            model=self.posterior(self.raw),
            objective=lambda model, data: -gpx.objectives.conjugate_mll(model, data),
            train_data=gpx.Dataset(self.X, self.y[:, None]),
            verbose=False,
        )
        return -float(losses[-1])


class GPyTorch(Library):
    def build(self):
        import gpytorch
        import torch

        torch.set_default_dtype(torch.float64)
        self.torch, self.gpytorch, k = torch, gpytorch, gpytorch.kernels
        self.X, self.y = torch.tensor(self.X), torch.tensor(self.y)

        def scaled(base, lengthscale, variance):
            return k.ScaleKernel(base.initialize(lengthscale=lengthscale)).initialize(
                outputscale=float(variance)
            )

        if self.co2:
            season = k.PeriodicKernel().initialize(lengthscale=1.3**2, period_length=1.0)
            kernel = (
                scaled(k.RBFKernel(), 67.0, 66**2)
                + scaled(k.RBFKernel(), 90.0, 2.4**2) * season
                + scaled(k.RQKernel().initialize(alpha=0.78), 1.2, 0.66**2)
                + scaled(k.RBFKernel(), 1.6 / 12, 0.18**2)
            )
        else:
            base = k.MaternKernel(ard_num_dims=self.X.shape[1])
            kernel = scaled(base, torch.tensor(self.lengthscale), 1)
        mean = gpytorch.means.ConstantMean() if self.constant else gpytorch.means.ZeroMean()

        class Model(gpytorch.models.ExactGP):
            def transform_inputs(self, X):  # BoTorch, whose L-BFGS fits it, asks for this
                return X

            def forward(self, X):
                return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))

        likelihood = gpytorch.likelihoods.GaussianLikelihood().initialize(noise=self.noise)
        self.model = Model(self.X, self.y, likelihood)
        self.model.mean, self.model.kernel = mean, kernel
        self.mll = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, self.model)
        gpytorch.settings.max_cholesky_size(10**9).__enter__()

    def gradient(self):
        model = self.model
        model.zero_grad()
        value = self.mll(model(self.X), self.y) * len(self.y)
        value.backward()
        if self.co2:
            return np.array([value.item()])
        owners = model.kernel.base_kernel, model.kernel, model.likelihood
        parts = [value]
        for owner, name in zip(owners, ("lengthscale", "outputscale", "noise"), strict=True):
            raw = getattr(owner, f"raw_{name}")  # its value is a softplus of this
            parts.append(raw.grad * getattr(owner, name) / raw.sigmoid())
        return np.hstack([part.numpy(force=True).ravel() for part in parts])

    def predictor(self, Q):
        Q = self.torch.tensor(Q)
        self.model.eval()

        def run():
            with self.torch.no_grad():
                prediction = self.model(Q)
                return np.stack([prediction.mean.numpy(), prediction.variance.numpy()])

        return run

    def fit(self):
        from botorch.optim.fit import fit_gpytorch_mll_scipy

        return -fit_gpytorch_mll_scipy(self.mll).fval * len(self.y)


class ScikitLearn(Library):
    def build(self):
        from sklearn.gaussian_process import GaussianProcessRegressor
        from sklearn.gaussian_process import kernels as k

        if self.co2:
            kernel = (
                66.0**2 * k.RBF(67)
                + 2.4**2 * k.RBF(90) * k.ExpSineSquared(1.3, 1)
                + 0.66**2 * k.RationalQuadratic(1.2, 0.78)
                + 0.18**2 * k.RBF(1.6 / 12)
            )
        else:
            kernel = k.Matern(self.lengthscale, nu=2.5) * k.ConstantKernel()
        self.regressor = functools.partial(
            GaussianProcessRegressor, kernel + k.WhiteKernel(self.noise), alpha=0
        )
        if not self.constant:
            self.held = self.regressor(optimizer=None).fit(self.X, self.y)

    def gradient(self):
        value, gradient = self.held.log_marginal_likelihood(self.held.kernel_.theta, True)
        return np.hstack([value] if self.co2 else [value, gradient])

    def predictor(self, Q):
        def run():
            mean, std = self.held.predict(Q, return_std=True)
            return np.stack([mean, std**2 - self.noise])

        return run

    def fit(self):
        # It has no mean to train, so it gets centred targets.
        return self.regressor().fit(self.X, self.y - self.y.mean()).log_marginal_likelihood_value_


LIBRARIES = {
    "jaxkern": Jaxkern,
    "GPyTorch": GPyTorch,
    "GPJax": GPJax,
    "tinygp": Tinygp,
    "scikit-learn": ScikitLearn,
}

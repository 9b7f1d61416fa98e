"""Sample a GP's hyperparameters with NumPyro's NUTS, straight through the marginal likelihood."""

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions, infer

import jaxkern as jk

jax.config.update("jax_enable_x64", True)

X = jnp.linspace(0, 1, 30)
y = jnp.sin(6 * X) + 0.2 * jax.random.normal(jax.random.key(0), X.shape)


def build(lengthscale, noise_variance):
    return jk.GP(jk.Matern52(lengthscale), noise_variance=noise_variance)


def model(X, y):
    lengthscale = numpyro.sample("lengthscale", distributions.LogNormal(-1, 1))
    noise_variance = numpyro.sample("noise_variance", distributions.LogNormal(-3, 1))
    numpyro.factor("y", jk.log_marginal_likelihood(build(lengthscale, noise_variance), X, y))


mcmc = infer.MCMC(infer.NUTS(model), num_warmup=300, num_samples=1000, progress_bar=False)
mcmc.run(jax.random.key(1), X, y)
mcmc.print_summary()
draws = mcmc.get_samples()

# A prediction that allows for the uncertain hyperparameters is a mixture over the draws.
each = jax.vmap(lambda draw: jk.predict(jk.condition(build(**draw), X, y), [1.2]))(draws)
std = jnp.sqrt(each.variance.mean() + each.mean.var())
print(f"f(1.2) = {each.mean.mean():.2f} ± {std:.2f}")

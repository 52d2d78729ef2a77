"""GPJax's own natural-gradient step, compiled once so that compilation is not timed."""

import equinox
import gpjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gpjax.natural_gradients import natural_gradient_step, partition_variational


def svgp_step(X, y, Z, batch_size):
    """Return a function that takes one float64 step, in the order of `gpjax.fit_natgrads`."""
    jax.config.update("jax_enable_x64", True)
    prior = gpjax.gps.Prior(
        mean_function=gpjax.mean_functions.Zero(),
        kernel=gpjax.kernels.RBF(lengthscale=jnp.ones(X.shape[1])),
    )
    q, hyper = partition_variational(
        gpjax.variational_families.WhitenedVariationalGaussian(
            prior * gpjax.likelihoods.Gaussian(), jnp.asarray(Z)
        )
    )
    adam = optax.adam(0.01)
    state = [q, hyper, adam.init(equinox.filter(hyper, equinox.is_array))]
    rng = np.random.default_rng(0)

    def loss(model, batch):
        return -gpjax.objectives.elbo(model, batch)

    @equinox.filter_jit
    def compiled(q, hyper, moments, X_batch, y_batch):
        batch = gpjax.Dataset(X_batch, y_batch, n_total=len(y))
        q, _ = natural_gradient_step(q, hyper, batch, loss, jnp.asarray(0.1), max_backoff=0)
        gradient = equinox.filter_grad(lambda hyper: loss(equinox.combine(q, hyper), batch))(hyper)
        updates, moments = adam.update(gradient, moments)
        return q, equinox.apply_updates(hyper, updates), moments

    def step():
        rows = rng.integers(len(y), size=batch_size)
        batch = jnp.asarray(X[rows]), jnp.asarray(y[rows, None])
        state[:] = jax.block_until_ready(compiled(*state, *batch))

    for _ in range(3):  # The first calls compile again, as weak types become strong ones.
        step()
    return step

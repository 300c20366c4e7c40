"""A deep Markov model in NumPyro, with the layers of `sequence_vae` and its default q."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO

WIDTH = 96
READER = 64


def _dense(w, name, x):
    return x @ w[name][0] + w[name][1]


def _transition(w, z):
    gain, bias = w["norm"]
    hidden = (1 + gain[0]) * jax.nn.standardize(_dense(w, "transition.0", z)) + bias
    output = _dense(w, "transition.1", jax.nn.relu(hidden))
    gate, proposed, spread = jnp.split(output, 3, axis=-1)
    linear = z + _dense(w, "direct", z)
    return linear + jax.nn.sigmoid(gate) * (proposed - linear), jax.nn.softplus(spread) + 1e-3


def _read_backwards(w, x):
    def step(state, inputs):
        own, new = jnp.split(_dense(w, "gru.state", state), 3, -1), jnp.split(inputs, 3, -1)
        reset, update = jax.nn.sigmoid(new[0] + own[0]), jax.nn.sigmoid(new[1] + own[1])
        state = update * state + (1 - update) * jnp.tanh(new[2] + reset * own[2])
        return state, state

    start = jnp.zeros((x.shape[1], READER))
    states = jax.lax.scan(step, start, _dense(w, "gru.input", x), reverse=True)[1]
    return _dense(w, "context", jnp.concatenate([states, x], axis=-1))


class Peer:
    def __init__(self, rolls, latent, batch_size):
        numpyro.enable_validation(False)
        self.rng, self.batch_size = np.random.default_rng(0), batch_size
        self.data, notes = jnp.asarray(rolls, "float32"), rolls.shape[2]
        shapes = {
            "transition.0": (latent, WIDTH),
            "transition.1": (WIDTH, 3 * latent),
            "norm": (1, WIDTH),
            "decoder.direct": (latent, notes),
            "direct": (latent, latent),
            "decoder.0": (latent, WIDTH),
            "decoder.1": (WIDTH, notes),
            "gru.input": (notes, 3 * READER),
            "gru.state": (READER, 3 * READER),
            "context": (READER + notes, 2 * READER),
            "state": (2 * latent, 2 * READER),
            "step": (2 * READER, 3 * latent),
        }
        weights = {
            name: (jnp.asarray(self.rng.normal(0, 0.03, shape), "float32"), jnp.zeros(shape[1]))
            for name, shape in shapes.items()
        }

        def model(x):
            w = numpyro.param("weights", weights)
            z = numpyro.sample("z", dist.Normal(jnp.zeros((*x.shape[:2], latent))).mask(False))
            logits = _dense(w, "decoder.1", jax.nn.relu(_dense(w, "decoder.0", z)))
            logits += _dense(w, "decoder.direct", z)
            numpyro.sample("obs", dist.Bernoulli(logits=logits).to_event(3), obs=x)

        def guide(x):
            w = numpyro.param("weights", weights)

            def step(last, inputs):
                context, noise = inputs
                centre, spread = _transition(w, last)
                hidden = jnp.tanh(context + _dense(w, "state", jnp.hstack([centre, last])))
                guess, weight, widening = jnp.split(_dense(w, "step", hidden), 3, axis=-1)
                logit = weight + 2 * jnp.log(spread)
                ratio = jnp.exp(jnp.tanh(widening) / 2 - jax.nn.softplus(logit) / 2)
                q = dist.Normal(centre + jax.nn.sigmoid(logit) * (guess - centre), spread * ratio)
                z = q.loc + q.scale * noise
                return z, (z, dist.kl_divergence(q, dist.Normal(centre, spread)))

            noise = jax.random.normal(numpyro.prng_key(), (*x.shape[:2], latent))
            z, kl = jax.lax.scan(step, jnp.zeros_like(noise[0]), (_read_backwards(w, x), noise))[1]
            # The KL stands for both densities of z, so that the transition runs only once.
            numpyro.sample("z", dist.Delta(z, kl))

        svi = SVI(model, guide, numpyro.optim.Adam(1e-3), Trace_ELBO())
        self.state = svi.init(jax.random.key(0), self.data[:batch_size].swapaxes(0, 1))

        def update(state, rows):
            return svi.update(state, self.data[rows].swapaxes(0, 1))

        self.scan = jax.jit(lambda state, rows: jax.lax.scan(update, state, rows))

    def run(self, n):
        rows = self.rng.integers(len(self.data), size=(n, self.batch_size))
        self.state, losses = self.scan(self.state, rows)
        assert np.isfinite(losses).all()

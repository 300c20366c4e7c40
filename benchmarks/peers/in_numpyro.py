"""NumPyro: data on the device, and steps inside ``lax.scan`` except for convolutions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, RenyiELBO, TraceMeanField_ELBO

LAYOUT = ("NHWC", "HWIO", "NHWC")


def _dense(w, name, h):
    return h @ w[f"{name}.weight"] + w[f"{name}.bias"]


def encode(network, w, x):
    if network == "conv":
        for i in range(3):
            kernel = w[f"enc.{i}.weight"]
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, LAYOUT)
            x = jax.nn.relu(x + w[f"enc.{i}.bias"])
        out = _dense(w, "enc.4", jax.nn.relu(_dense(w, "enc.3", x.reshape(len(x), -1))))
    else:
        out = _dense(w, "enc.1", jax.nn.relu(_dense(w, "enc.0", x)))
    mu, rho = jnp.split(out, 2, axis=-1)
    return dist.Normal(mu, jax.nn.softplus(rho)).to_event(1)


def decode(network, w, z):
    if network == "irt":
        return dist.Bernoulli(logits=w["a"] * z + w["b"]).to_event(1)
    h = _dense(w, "dec.1", jax.nn.relu(_dense(w, "dec.0", z)))
    if network == "dense":
        return dist.Bernoulli(logits=h).to_event(1)
    h = h.reshape(-1, 24, 24, 64)
    for i in (2, 3, 4):
        kernel, h = w[f"dec.{i}.weight"], jax.nn.relu(h)
        h = jax.lax.conv_transpose(h, kernel, (1, 1), "VALID", None, LAYOUT, transpose_kernel=True)
        h = h + w[f"dec.{i}.bias"]
    return dist.Normal(jax.nn.sigmoid(h), 0.1).to_event(3)


class Peer:
    def __init__(self, work, weights):
        numpyro.enable_validation(False)
        self.work, self.data, self.key = work, jnp.asarray(work.data), jax.random.key(0)
        self.rng, self.order = np.random.default_rng(0), np.zeros((0, work.batch_size), "int32")
        weights = {name: jnp.asarray(value, "float32") for name, value in weights.items()}
        encoder = {name: value for name, value in weights.items() if name.startswith("enc")}
        decoder = {name: value for name, value in weights.items() if name not in encoder}
        size = {"dense": 20, "conv": 2, "irt": 1}[work.network]

        def model(x):
            w = numpyro.param("decoder", decoder)
            with numpyro.plate("rows", len(x)):
                z = numpyro.sample("z", dist.Normal(jnp.zeros(size), 1).to_event(1))
                numpyro.sample("obs", decode(work.network, w, z), obs=x)

        def guide(x):
            w = numpyro.param("encoder", encoder)
            with numpyro.plate("rows", len(x)):
                numpyro.sample("z", encode(work.network, w, x))

        loss = RenyiELBO(0, work.n_draws) if work.n_draws > 1 else TraceMeanField_ELBO()
        self.svi = SVI(model, guide, numpyro.optim.Adam(work.rate), loss)
        self.state = self.svi.init(self.key, self.data[: work.batch_size].astype("float32"))
        self.step = jax.jit(self._step, donate_argnums=1)
        self.scan = jax.jit(
            lambda data, state, rows: jax.lax.scan(partial(self._step, data), state, rows),
            donate_argnums=1,
        )

    def _step(self, data, state, rows):
        x = data[rows]
        if self.work.fresh:
            key = jax.random.fold_in(state.rng_key, 1)
            x = jax.random.bits(key, x.shape, "uint16") % 255 < x
        return self.svi.update(state, x.astype("float32"))

    def _batches(self, n):
        size = self.work.batch_size
        while len(self.order) < n:
            epoch = self.rng.permutation(len(self.data))[: len(self.data) // size * size]
            self.order = np.concatenate([self.order, epoch.reshape(-1, size).astype("int32")])
        batches, self.order = self.order[:n], self.order[n:]
        return batches

    def run(self, n):
        # Convolutions inside a loop are many times slower, and long steps gain nothing from one.
        if self.work.network == "conv" or self.work.n_draws > 1:
            for rows in self._batches(n):
                self.state, loss = self.step(self.data, self.state, rows)
        else:
            self.state, loss = self.scan(self.data, self.state, self._batches(n))
        jax.block_until_ready((self.state, loss))

    def objective(self, x, repeats):
        evaluate = jax.jit(self.svi.evaluate)
        keys = jax.random.split(self.key, repeats)
        losses = [evaluate(self.state._replace(rng_key=key), x.astype("float32")) for key in keys]
        return -np.array(losses) / len(x)

    def evidence_function(self, rows_per_call=5, draws_per_call=100):
        """Importance sampling in chunks, with the encoder run once per chunk of rows."""

        @partial(jax.jit, static_argnums=3)
        def chunk(params, x, key, n_draws):
            q = encode(self.work.network, params["encoder"], x)

            def log_weights(key):
                z = q.sample(key, (draws_per_call,))
                likelihood = decode(self.work.network, params["decoder"], z).log_prob(x)
                return likelihood + dist.Normal().log_prob(z).sum(-1) - q.log_prob(z)

            found = jax.lax.map(log_weights, jax.random.split(key, n_draws // draws_per_call))
            return jax.nn.logsumexp(found, axis=(0, 1)) - jnp.log(n_draws)

        def evidence(x, n_draws):
            params = self.svi.get_params(self.state)
            parts = np.split(x.astype("float32"), len(x) // rows_per_call)
            keys = jax.random.split(self.key, len(parts))
            return np.concatenate([chunk(params, *pair, n_draws) for pair in zip(parts, keys)])

        return evidence

"""Pyro on the PyTorch peer's networks, with validation off and one fused Adam for all weights."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import TraceMeanField_ELBO

from benchmarks.peers import in_torch


class Peer(in_torch.Peer):
    def __init__(self, work, weights):
        super().__init__(work, weights)
        pyro.enable_validation(False)
        self.elbo = TraceMeanField_ELBO(max_plate_nesting=1)

    def model(self, x):
        network = self.work.network
        prior = dist.Normal(torch.zeros({"dense": 20, "conv": 2, "irt": 1}[network]), 1)
        with pyro.plate("rows", len(x)):
            out = in_torch.decode(network, self.w, pyro.sample("z", prior.to_event(1)))
            likelihood = dist.Normal(out, 0.1) if network == "conv" else dist.Bernoulli(logits=out)
            pyro.sample("obs", likelihood.to_event(x.ndim - 1), obs=x)

    def guide(self, x):
        with pyro.plate("rows", len(x)):
            pyro.sample(
                "z", dist.Normal(*in_torch.encode(self.work.network, self.w, x)).to_event(1)
            )

    def loss(self, x):
        return self.elbo.differentiable_loss(self.model, self.guide, x)

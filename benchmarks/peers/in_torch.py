"""Plain PyTorch: fused Adam, a fused Bernoulli term, and convolutions with channels last."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence


def _parameter(value):
    tensor = torch.tensor(value, dtype=torch.float32)
    if tensor.ndim == 4:
        tensor = tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return torch.nn.Parameter(tensor)


def _dense(w, name, h):
    return torch.addmm(w[f"{name}.bias"], h, w[f"{name}.weight"])


def encode(network, w, x):
    if network == "conv":
        x = x.permute(0, 3, 1, 2)
        for i in range(3):
            x = F.conv2d(x, w[f"enc.{i}.weight"], w[f"enc.{i}.bias"]).relu_()
        out = _dense(w, "enc.4", _dense(w, "enc.3", x.permute(0, 2, 3, 1).flatten(1)).relu_())
    else:
        out = _dense(w, "enc.1", _dense(w, "enc.0", x).relu_())
    mu, rho = out.chunk(2, dim=-1)
    return mu, F.softplus(rho)


def decode(network, w, z):
    """Logits, or for the convolutional model means."""
    if network == "irt":
        return w["a"] * z + w["b"]
    h = _dense(w, "dec.1", _dense(w, "dec.0", z.flatten(0, -2)).relu_())
    if network == "dense":
        return h.unflatten(0, z.shape[:-1])
    h = h.relu_().view(-1, 24, 24, 64).permute(0, 3, 1, 2)
    for i in (2, 3, 4):
        h = F.conv_transpose2d(h, w[f"dec.{i}.weight"], w[f"dec.{i}.bias"])
        h = h.relu_() if i < 4 else h.sigmoid()
    return h.permute(0, 2, 3, 1)


class Peer:
    def __init__(self, work, weights):
        torch.manual_seed(0)
        torch.distributions.Distribution.set_default_validate_args(False)
        self.work, self.data = work, torch.from_numpy(work.data)
        self.w = {name: _parameter(value) for name, value in weights.items()}
        self.optimizer = torch.optim.Adam(self.w.values(), work.rate, fused=True)
        self.batches = self._batches()

    def _batches(self):
        while True:
            for rows in torch.randperm(len(self.data)).split(self.work.batch_size):
                x = self.data[rows].float()
                yield torch.bernoulli(x / 255) if self.work.fresh else x

    def loss(self, x):
        network, count = self.work.network, self.work.n_draws
        q, prior = Normal(*encode(network, self.w, x)), Normal(0.0, 1.0)
        z = q.rsample((count,))
        out = decode(network, self.w, z)
        if network == "conv":
            return kl_divergence(q, prior).sum() - Normal(out, 0.1).log_prob(x).sum()
        misfit = F.binary_cross_entropy_with_logits(out, x.expand_as(out), reduction="none").sum(-1)
        if count == 1:
            return misfit.sum() + kl_divergence(q, prior).sum()
        log_weights = (prior.log_prob(z) - q.log_prob(z)).sum(-1) - misfit
        return (math.log(count) - log_weights.logsumexp(0)).sum()

    def run(self, n):
        for _ in range(n):
            self.optimizer.zero_grad()
            self.loss(next(self.batches)).backward()
            self.optimizer.step()

    def objective(self, x, repeats):
        with torch.no_grad():
            x = torch.from_numpy(x).float()
            return -np.array([float(self.loss(x)) for _ in range(repeats)]) / len(x)

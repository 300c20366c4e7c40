"""Amortized variational inference and variational autoencoders for PyMC models."""

from pm_vae import datasets, guides, nets
from pm_vae._approximation import AmortizedApproximation
from pm_vae._compare import compare
from pm_vae._data.table import Binarized
from pm_vae._diagnosis.report import Report
from pm_vae._inference import AmortizedADVI, fit
from pm_vae._model.parameters import param
from pm_vae._q.kl import kl_divergence, register_kl
from pm_vae._training.objectives import ELBO, IWAE, Warmup
from pm_vae._training.trainer import NonFiniteError
from pm_vae._version import __version__

"""Amortized variational inference and variational autoencoders for PyMC models."""

from pm_vae import cells, datasets, distributions, extend, guides, models, nets, plots, priors
from pm_vae._api.advi import AmortizedADVI
from pm_vae._api.approximation import AmortizedApproximation
from pm_vae._api.compare import compare
from pm_vae._api.fit import fit
from pm_vae._api.load import load
from pm_vae._api.sample import sample
from pm_vae._data.container import Data
from pm_vae._data.table import Binarized
from pm_vae._marginal.calibration import Calibration
from pm_vae._model.parameters import param
from pm_vae._q.kl import kl_divergence, register_kl
from pm_vae._results.diagnosis.report import Report
from pm_vae._variational.objectives import ELBO, IWAE, Warmup
from pm_vae._variational.optimizer import SOAP, Adam
from pm_vae._variational.trainer import NonFiniteError
from pm_vae._version import __version__

__all__ = [
    "ELBO",
    "IWAE",
    "SOAP",
    "Adam",
    "AmortizedADVI",
    "AmortizedApproximation",
    "Binarized",
    "Calibration",
    "Data",
    "NonFiniteError",
    "Report",
    "Warmup",
    "__version__",
    "cells",
    "compare",
    "datasets",
    "distributions",
    "extend",
    "fit",
    "guides",
    "kl_divergence",
    "load",
    "models",
    "nets",
    "param",
    "plots",
    "priors",
    "register_kl",
    "sample",
]

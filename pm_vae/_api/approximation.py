"""The result of a fit. Its methods check their options and hand over to `_results`."""

import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, final, overload

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import xarray as xr
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable

from pm_vae._api import bambi
from pm_vae._api.calibrate import calibrated
from pm_vae._api.posterior import posterior_of
from pm_vae._base import limits
from pm_vae._base.compat import double_precision
from pm_vae._base.containers import InferenceData
from pm_vae._base.types import DataLike, Seed, TableLike
from pm_vae._base.validate import one_of, warn, whole_number
from pm_vae._data.rows import Rows
from pm_vae._marginal.calibration import Calibration
from pm_vae._results import (
    bounds,
    completion,
    container,
    decoding,
    evidence,
    exported,
    forecast,
    frames,
    generation,
    latents,
    long_frames,
    pointwise,
    summary,
    symbolic,
)
from pm_vae._results.diagnosis.findings import diagnose
from pm_vae._results.diagnosis.report import Report
from pm_vae._results.diagnosis.variance import estimator_variance
from pm_vae._results.imputations import imputations
from pm_vae._results.lengths import without_guesses
from pm_vae._results.questions import questioned, ready_for
from pm_vae._saving import contents, pickling
from pm_vae._variational.fit import Fit
from pm_vae._variational.objective import Objective, closed_forms
from pm_vae._variational.train import Watchers, plan, train
from pm_vae._variational.widening import widened


def _size(chunk_size: int | None) -> int | None:
    return None if chunk_size is None else limits.size("chunk_size", chunk_size)


@final
class AmortizedApproximation:
    """A fitted model, as `fit` and `load` return it. It owns its weights.

    Wherever a method takes `data`, that has any form that `fit` takes and any number of rows; None
    means all the rows that the fit was given. Results are ``xarray.Dataset``s in row order, and
    densities are in nats. `n_samples` counts draws from q for each row. Without a `random_seed` the
    fit's own is used, so a call gives the same answer each time. `chunk_size`, the number of rows
    computed at once, changes only speed and memory.

    In a fit with `group`, each group is a row. Its `data` is in long format, as a dict or a
    DataFrame, and the index holds any labels. Groups come in the sorted order of those, and
    observations in the order given. `known` says whether those labels name the fit's own groups.
    True joins the new rows to the rows that each group had in the fit, and False takes every group
    as new. By default a fitted group is joined if it comes with no observed outcome, as for a
    forecast; with outcomes, the rows given are all that it has.

    Where a method gives an observed variable's mean, a categorical or ordinal one has its most
    probable class, and `<name>_probs`. A mean without a formula comes from 1,000 draws, and the
    median stands in for one that does not exist.

    A row unlike the training rows, in which cells are missing or in how far out it lies, has its q
    refined first, as by ``encode(refine=400)``. Only `gaps` starts from the bare encoder.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit = fit

    def _ask(
        self, data: DataLike | None, n_samples: int, random_seed: Seed, known: bool | None = False
    ) -> tuple[Fit, Rows, int, int]:
        n_draws = limits.draws("n_samples", n_samples)
        return *questioned(self._fit, data, known), n_draws, self._fit.seed(random_seed)

    @property
    def model(self) -> pm.Model:
        """The model that was fitted."""
        return self._fit.model

    @property
    def hist(self) -> np.ndarray:
        """The loss of each step: the negative objective for the whole data set. NaN if skipped."""
        return self._fit.history.loss * self._fit.n_train

    @property
    def elbo_trace(self) -> xr.Dataset:
        """`elbo`, `expected_log_likelihood` and `kl_<name>` of each step, per row.

        They are never weighted by beta. `validation_elbo` runs along `validation_step`.
        """
        return self._fit.history.trace()

    @property
    def point_estimates(self) -> dict[str, np.ndarray]:
        """The value of each `param`, network weight and listed variable, on its own scale."""
        weights, parameters = self._fit.weights, self._fit.program.parameters
        return {p.name: p.constrained(weights[p.name]) for p in parameters if not p.internal}

    @property
    def calibration(self) -> Calibration | None:
        """For a result of `calibrate`: its checks, standard errors and log marginal likelihood."""
        return self._fit.calibration

    @property
    def params(self) -> list[SharedVariable]:
        """Copies of all trained arrays as shared variables, which PyMC's callbacks read."""
        return [pytensor.shared(np.array(x), name=name) for name, x in self._fit.weights.items()]

    @property
    def mean(self) -> Variable:
        """The mean of the global variables' q, flat and on the unconstrained scale, as in PyMC.

        They come in the order of ``model.free_RVs``. Read it with ``.eval()``; it follows the fit
        as that trains, for a ``Tracker``.
        """
        return self._fit.mirror(symbolic.mean)

    @property
    def std(self) -> Variable:
        """The standard deviations that go with `mean`."""
        return self._fit.mirror(symbolic.std)

    @property
    def cov(self) -> Variable:
        """The covariance matrix that goes with `mean`."""
        return self._fit.mirror(symbolic.cov)

    @property
    @double_precision()
    def kl_forms(self) -> dict[str, str]:
        """For each free variable, "analytic" or "monte_carlo": how training took its KL."""
        program = self._fit.program
        closed = closed_forms(program, self._fit.settings.objective.sampling())
        return {p.site.name: "analytic" if p in closed else "monte_carlo" for p in program.qs}

    @double_precision()
    def elbo(
        self,
        data: DataLike | None = None,
        n_samples: int = 10,
        *,
        kl: str | None = None,
        random_seed: Seed = None,
        chunk_size: int | None = None,
    ) -> xr.Dataset:
        """Each row's `elbo`, `expected_log_likelihood` and `kl_<name>`, never weighted by beta.

        A global term is divided by the number of training rows, so that `elbo` sums over those to
        the ELBO of the data set. `kl` is as for `ELBO`, and by default as in training.
        """
        return bounds.elbo(*self._ask(data, n_samples, random_seed), kl, _size(chunk_size))

    @double_precision()
    def log_evidence(
        self,
        data: DataLike | None = None,
        n_samples: int = 1000,
        *,
        method: Literal["auto", "importance"] = "auto",
        random_seed: Seed = None,
        chunk_size: int | None = None,
    ) -> xr.Dataset:
        """Each row's log p(x); with global variables, log E_q(g) p(x | g).

        A row whose importance weights from q fail their checks gets a Gaussian solved for it, and
        then annealing. More `n_samples` lengthen those too. ``method="importance"`` stops at q's
        own draws, as papers do.

        Returns
        -------
        xarray.Dataset
            `log_evidence` and its Monte Carlo error `mcse`; `gap`, its excess over the row's ELBO
            without global terms; `rung`, which is 1 for q, 2 for a solved Gaussian and 3 for
            annealing; and `reliable`, whether that rung's check passed. `pareto_k` is that of the
            weights: −inf where q is exact, and NaN after annealing or under 30 draws.
        """
        climbs = one_of("method", method, ("auto", "importance")) == "auto"
        asked = self._ask(data, n_samples, random_seed)
        return evidence.log_evidence(*asked, _size(chunk_size), climbs)

    @double_precision()
    def gaps(
        self,
        data: DataLike | None = None,
        n_samples: int = 1000,
        *,
        steps: int = 200,
        random_seed: Seed = None,
    ) -> xr.Dataset:
        """Split each row's gap by optimizing its q for `steps` steps from the encoder's answer.

        Returns
        -------
        xarray.Dataset
            `elbo`, `refined_elbo` and `log_evidence`; and their differences `amortization_gap`,
            which a better encoder closes, `approximation_gap`, which needs a richer family, and
            their sum `gap`.
        """
        fit, rows, n_draws, seed = self._ask(data, n_samples, random_seed)
        return evidence.gaps(fit, rows, n_draws, limits.steps("steps", steps), seed)

    @double_precision()
    def encode(
        self,
        data: DataLike | None = None,
        *,
        var_names: Sequence[str] = (),
        refine: int = 0,
        n_samples: int = 1000,
        random_seed: Seed = None,
        chunk_size: int | None = None,
        known: bool | None = None,
    ) -> xr.Dataset:
        """`<name>_mean` and `<name>_sd` under q, on each local variable's own scale.

        A discrete variable has `<name>_probs`. `var_names` adds Deterministics, such as the effects
        of a non-centred model. `refine` first optimizes each row's q for that many steps. Draws are
        used only where the moments have no closed form.
        """
        fit, rows, n_draws, seed = self._ask(data, n_samples, random_seed, known)
        steps = limits.steps("refine", refine, 0)
        found = latents.encode(fit, rows, n_draws, steps, seed, _size(chunk_size), var_names or ())
        return without_guesses(found, fit, rows)

    @double_precision()
    def encoder(self) -> exported.Encode:
        """`encode` as a pure JAX function, for ``jax.jit`` and ``jax.export``.

        It takes an array with the rows first, or a dict of them by the names of the inputs, and
        returns a dict of what `encode` gives. The weights are those of now. Unlike `encode` it
        takes categories as their codes, checks no values, and refines no unusual row. A missing
        cell gives NaN, unless that input had some in training.

        Raises
        ------
        ValueError
            For a grouped or a calibrated fit.

        Examples
        --------
        >>> rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 64"), "float32")
        >>> content = jax.export.export(jax.jit(approx.encoder()))(rows).serialize()
        """
        return exported.encoder(self._fit)

    @double_precision()
    def latent_usage(
        self, data: DataLike | None = None, n_samples: int = 100, *, random_seed: Seed = None
    ) -> xr.Dataset:
        """How much each dimension of each local variable is used.

        Returns
        -------
        xarray.Dataset
            `<name>_kl`, the mean KL over rows, or its total where it does not split by dimension;
            `<name>_activity`, the variance of q's mean between rows; and `<name>_active`, whether
            that is over 1% of the dimension's whole variance.
        """
        return latents.usage(*self._ask(data, n_samples, random_seed))

    @double_precision()
    def decode(
        self, values: DataLike, data: DataLike | None = None, *, random_seed: Seed = None
    ) -> xr.Dataset:
        """Each observed variable's mean at `values`, a dict from local variables to their rows.

        `data` gives the covariates of those rows, if the model has any. Global variables are
        averaged over 100 draws from q, unless `values` has them too.
        """
        fit = self._fit
        return decoding.decode(fit, values, data, fit.seed(random_seed))

    @double_precision()
    def reconstruct(
        self,
        data: DataLike | None = None,
        n_samples: int = 100,
        *,
        random_seed: Seed = None,
        known: bool | None = None,
    ) -> xr.Dataset:
        """Each observed variable's mean, averaged over each row's q."""
        fit, rows, n_draws, seed = self._ask(data, n_samples, random_seed, known)
        return without_guesses(completion.reconstruct(fit, rows, n_draws, seed), fit, rows)

    @overload
    def impute(
        self,
        data: DataLike | None = None,
        n_samples: int = 1000,
        *,
        draws: int | None = None,
        random_seed: Seed = None,
        as_frame: Literal[False] = False,
        known: bool | None = None,
    ) -> xr.Dataset: ...

    @overload
    def impute(
        self,
        data: DataLike | None = None,
        n_samples: int = 1000,
        *,
        draws: None = None,
        random_seed: Seed = None,
        as_frame: Literal[True],
        known: bool | None = None,
    ) -> pd.DataFrame: ...

    @overload
    def impute(
        self,
        data: DataLike | None = None,
        n_samples: int = 1000,
        *,
        draws: int,
        random_seed: Seed = None,
        as_frame: Literal[True],
        known: bool | None = None,
    ) -> list[pd.DataFrame]: ...

    @double_precision()
    def impute(
        self,
        data: DataLike | None = None,
        n_samples: int = 1000,
        *,
        draws: int | None = None,
        random_seed: Seed = None,
        as_frame: bool = False,
        known: bool | None = None,
    ) -> xr.Dataset | pd.DataFrame | list[pd.DataFrame]:
        """The observed variables with each missing cell filled by its posterior mean.

        With `draws`, that many completed data sets along a `draw` dimension, for multiple
        imputation by Rubin's rules. Each has its own draw of the global variables, and its own
        point estimates from a short refit under the Bayesian bootstrap. The refits together take
        at most as many steps as the fit did. Cells are assumed to be missing at random. A row whose
        importance weights fail climbs as in `log_evidence`.

        With `as_frame`, a pandas DataFrame with the data's columns, dtypes and labels, or a list of
        them for `draws`. Observed cells are copied. Means are rounded as their column is.
        """
        n_draws, seed = limits.draws("n_samples", n_samples), self._fit.seed(random_seed)
        fit, rows = questioned(self._fit, data, known, tells_of_fitted=True)
        long = long_frames.long_frame(rows.dataset) if as_frame else None
        if as_frame and not long:
            frames.require_table(fit)

        def framed(found: xr.Dataset) -> pd.DataFrame:
            if long:
                return long_frames.filled(found, *long)
            return frames.imputed(fit, found, rows.dataset, data)

        if draws is None:
            found = without_guesses(completion.impute(fit, rows, n_draws, seed), fit, rows)
            return framed(found) if as_frame else found
        found = imputations(fit, rows, n_draws, limits.draws("draws", draws), seed)
        found = without_guesses(found, fit, rows)
        return [framed(found.isel(draw=i)) for i in range(draws)] if as_frame else found

    @overload
    def generate(
        self,
        n: int,
        data: DataLike | None = None,
        *,
        mean: bool = False,
        random_seed: Seed = None,
        as_frame: Literal[False] = False,
    ) -> xr.Dataset: ...

    @overload
    def generate(
        self,
        n: int,
        data: DataLike | None = None,
        *,
        mean: bool = False,
        random_seed: Seed = None,
        as_frame: Literal[True],
    ) -> pd.DataFrame: ...

    @double_precision()
    def generate(
        self,
        n: int,
        data: DataLike | None = None,
        *,
        mean: bool = False,
        random_seed: Seed = None,
        as_frame: bool = False,
    ) -> xr.Dataset | pd.DataFrame:
        """Draw `n` new rows, with local variables from their prior. Potentials play no part.

        `data` is one row or `n`. It gives the covariates, which by default come from random
        training rows. Any observed values in it are conditions: the new rows keep them, and the
        rest is drawn given them. The observations to draw may be NaN or left out. Where a
        likelihood reads its own data, as `count_vae` reads totals, complete rows give only that.

        With `mean`, each row is the likelihood's mean rather than a draw from it, but an observed
        variable on which the conditions depend is still a draw given them. A decoder that
        reads other observed variables, or the earlier cells of its own, gets the generated ones.
        With `as_frame`, a pandas DataFrame with the training data's columns, dtypes and labels.
        """
        fit = self._fit
        n, seed = whole_number("n", n), fit.seed(random_seed)
        found = generation.generate(fit, n, data, mean, seed, ready_for)
        frames.warn_of_far_conditions(fit, found)
        return frames.generated(fit, found) if as_frame else found.rows

    @double_precision()
    def forecast(
        self,
        data: DataLike | None = None,
        steps: int = 1,
        *,
        draws: int = 500,
        random_seed: Seed = None,
    ) -> xr.Dataset:
        """Draw the `steps` that follow each series' last observation, given all of that series.

        For a model with a chain in each row. The steps may lie beyond any length seen in training.
        Covariates of those steps must be in `data`, with NaN for the observations there. Each draw
        has its own global variables, and point estimates are held as they were trained.

        Returns
        -------
        xarray.Dataset
            Each observed variable, local variable and Deterministic that has steps, by `draw`, row
            and `step`, which counts from 1. The coordinate `length` says where each series ended,
            and for a long frame `time` says when each step is.
        """
        n_ahead, count = limits.size("steps", steps), limits.draws("draws", draws)
        fit, rows = questioned(self._fit, data)
        found = forecast.forecast(fit, rows, n_ahead, count, self._fit.seed(random_seed))
        long = long_frames.long_frame(rows.dataset)
        return long_frames.with_times(found, *long) if long else found

    @double_precision()
    def sample(
        self,
        draws: int = 500,
        data: DataLike | None = None,
        var_names: Sequence[str] | None = None,
        log_likelihood: bool | Literal["group", "observation"] = False,
        *,
        n_samples: int = pointwise.IMPORTANCE_DRAWS,
        random_seed: Seed = None,
        known: bool | None = None,
        calibrate: bool = True,
    ) -> InferenceData:
        """The posterior in ArviZ's container, as one chain, with the data and the ELBO trace.

        The first call does what `calibrate` does, and keeps the result beside this fit, which stays
        as it is. Without global variables, the point estimates are held as they were trained.

        Parameters
        ----------
        draws : int
        data : optional
            New rows, whose local variables go to the `predictions` group.
        var_names : list of str, optional
            By default, every free variable and deterministic.
        log_likelihood : bool or {"group", "observation"}
            Add each row's log-likelihood given the global variables, for ``az.loo``. Its local
            variables are integrated out as by ``log_evidence(n_samples)``. A calibrated fit with
            up to six values in a row takes a lattice instead, which grows with `n_samples`. A row
            of the fit with nothing observed is left out. "observation" gives each observation's
            instead, given all the variables.
        calibrate : bool
            False gives q's own draws, whose spread can be far too small. Where calibration is out
            of reach, those are given with a warning.
        """
        count, seed = whole_number("draws", draws), self._fit.seed(random_seed)
        backend, asked = bambi.backend_of(self._fit.model), container.names_of(var_names)
        names = backend.needed_for(asked) if backend and asked else asked
        unit, n_inner = container.unit_of(log_likelihood), limits.draws("n_samples", n_samples)
        extra = {"elbo_trace": self.elbo_trace} if self._fit.state.step else {}
        wanted = container.Contents(count, names, unit, n_inner)
        fit, rows = questioned(self._fit, data, known)
        if one_of("calibrate", calibrate, (True, False)):
            container.require_drawable(fit.structure, rows, wanted, is_new=data is not None)
            if (posterior := posterior_of(self._fit, rows)) is not self._fit:
                fit = posterior if data is None else widened(posterior, rows)
        groups = container.groups(fit, rows, wanted, seed)
        idata = container.assembled(groups | extra)
        return backend.finished(idata, asked) if backend else idata

    @double_precision()
    def sample_node(
        self,
        node: Variable | Sequence[Variable],
        size: int | Variable | None = None,
        deterministic: bool = False,
        more_replacements: Mapping[Variable, TableLike] | None = None,
    ) -> Variable | list[Variable]:
        """An expression of the model's variables with draws from q in their place, as in PyMC.

        Local variables are those of the fit's own rows. Draw with ``pm.draw`` or ``pm.compile``.

        Parameters
        ----------
        node : TensorVariable or list of them
        size : int or scalar TensorVariable, optional
            Draws along a new first axis.
        deterministic : bool
            Put each variable at the centre of its q instead.
        more_replacements : dict, optional
            Other parts of the expression to replace, such as covariates.
        """
        nodes = [node] if isinstance(node, Variable) else list(node)
        size = size if isinstance(size, Variable | None) else limits.draws("size", size)
        found = symbolic.sample_node(self._fit, nodes, size, deterministic, more_replacements or {})
        return found[0] if isinstance(node, Variable) else found

    @double_precision()
    def estimator_variance(
        self,
        n_samples: Sequence[int] = (1, 4, 16),
        estimators: Mapping[str, Objective] | None = None,
        *,
        data: DataLike | None = None,
        repeats: int = 200,
        random_seed: Seed = None,
    ) -> xr.Dataset:
        """The noise of each estimator on one fixed batch, against its number of draws.

        `estimators` names objectives; by default, the ELBO's forms that suit the model.

        Returns
        -------
        xarray.Dataset
            By `estimator` and `n_samples`: the objective's `value` per row, its `value_variance`,
            and `gradient_variance`, summed over all parameters.
        """
        counts = [limits.draws("n_samples", count) for count in np.ravel(n_samples).tolist()]
        fit, repeats = self._fit, limits.draws("repeats", repeats, 2)
        rows, seed = fit.rows(data), fit.seed(random_seed)
        return estimator_variance(fit, rows, counts, estimators, repeats, seed)

    @double_precision()
    def diagnose(self, data: DataLike | None = None, *, random_seed: Seed = None) -> Report:
        """Say whether the fit has converged, collapsed or overfitted, and what can be trusted.

        It holds the global variables against their marginal posterior, and checks the evidence.
        `data` is held-out rows; by default the validation rows, if there are any.
        """
        return diagnose(self._fit, data, self._fit.seed(random_seed))

    @double_precision()
    def calibrate(
        self, draws: int = 1000, *, random_seed: Seed = None, progressbar: bool = True
    ) -> "AmortizedApproximation":
        """A new result, whose global posterior has each row's local variables integrated out.

        Its `sample` and `encode` draw the local variables from their posterior given each global
        draw. Each `param` moves to its maximum marginal likelihood, and network weights stay
        fixed. Where a check fails, it climbs the ladder of `sample`, and `calibration` names the
        rung. Ctrl-C returns the best answer so far. This result stays as it is.

        Parameters
        ----------
        draws : int
            The effective number of global draws to aim at.

        Raises
        ------
        ValueError
            For over 1,024 outcomes in a row. For over 2,000 global values, if the fit has point
            estimates or rows that are not the model's own. For such rows with over 64 continuous
            values each, if the model has global variables.
        """
        wanted = max(limits.draws("draws", draws), 100)
        fit = calibrated(self._fit, wanted, self._fit.seed(random_seed), progressbar)
        if fit is None:
            warn("Calibration was interrupted before it had an answer. This is the fit as it was.")
            return self
        return AmortizedApproximation(fit)

    @double_precision()
    def refine(self, n: int, progressbar: bool = True) -> "AmortizedApproximation":
        """Train this fit for `n` more steps, and return it.

        The default optimizer finishes an interrupted schedule, or else starts a new one, whose
        peak rate is lower where `n` is less than the steps so far. It undoes a calibration.
        """
        stretch = plan(self._fit, limits.steps("n", n, 0))
        scores = (bounds.validation_score, evidence.held_out_score)
        train(self._fit, stretch, Watchers(self, *scores, progressbar=progressbar))
        return self

    def update_model(self) -> None:
        """Put this fit's point estimates into the model, for PyMC's own functions to use.

        Fitting and loading do this too, so it is needed only after another fit of the same model.
        """
        self._fit.update_model()

    @double_precision()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit to one file for `load`, without the training data or any code."""
        contents.save(self._fit, Path(path))

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (pickling.dumps(self._fit),)

    def __repr__(self) -> str:
        return summary.as_text(self._fit, self.kl_forms)

    def _repr_html_(self) -> str:
        return summary.as_html(self._fit, self.kl_forms)


def fit_of(approx: AmortizedApproximation) -> Fit:
    """For the functions that take a result: `compare` and the plots."""
    return approx._fit


def _unpickle(content: bytes) -> AmortizedApproximation:
    return AmortizedApproximation(pickle.loads(content))

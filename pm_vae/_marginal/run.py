"""What a call has asked of whichever rung answers it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from pm_vae._marginal.convergence import LIMITS


@dataclass(frozen=True)
class Run:
    """The arguments of ``pm.sample`` that have a meaning on several rungs."""

    # For each chain.
    draws: int
    chains: int
    # The effective number of draws at which reweighting aims.
    wanted: int
    seed: int
    tune: int | None = None
    cores: int | None = None
    blas_cores: int = 1
    # Options of NUTS, such as `target_accept`.
    nuts: Mapping[str, object] = field(default_factory=dict)

    @property
    def n_chains(self) -> int:
        """How many are run. One alone could not be judged."""
        return max(2, self.chains)

    @property
    def length(self) -> int:
        """How many draws of each are judged."""
        return max(self.draws, LIMITS.fewest_draws)

    @property
    def n_cores(self) -> int:
        return self.cores or min(self.n_chains, os.cpu_count() or 1)

    def target_accept(self, default: float) -> float:
        return float(str(self.nuts.get("target_accept", default)))

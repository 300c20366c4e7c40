"""`pv.sample` against long runs of NUTS: ``python -m benchmarks.posteriors [NAME ...]``.

``--nuts`` makes the references again, with nutpie.
"""

import argparse
import json
import time
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm

import pm_vae as pv
from benchmarks import mixed_models

REFERENCES = Path(__file__).with_name("posteriors.json")
# These have one entry for each unit.
_LOCAL = ("u", "z", "log_ka", "log_cl", "trait", "ability", "walk", "x")
# Chains and draws. The authorities' sd mixes slowly, and the graded answers are slow to evaluate.
_RUNS = {"chem97": (2, 20_000), "bfi": (2, 2000)}


def _reference(name: str) -> dict[str, dict[str, list[float]]]:
    model = mixed_models.for_nuts(name)
    names = [rv.name for rv in model.free_RVs if rv.name not in _LOCAL]
    chains, count = _RUNS.get(name, (4, 4000))
    draws = pm.sample(
        count,
        chains=chains,
        model=model,
        nuts_sampler="nutpie",
        target_accept=0.9,
        var_names=names,
        random_seed=1,
        progressbar=False,
    ).posterior
    found = {}
    for name in names:
        x = draws[name].to_numpy().reshape(chains, count, -1)
        columns = list(np.moveaxis(x, -1, 0))
        parts = {
            "mean": x.mean(axis=(0, 1)),
            "sd": x.std(axis=(0, 1)),
            "mean_error": [az.mcse(column, method="mean") for column in columns],
            "sd_error": [az.mcse(column, method="sd") for column in columns],
        }
        assert max(map(az.rhat, columns)) < 1.01, name
        found[name] = {key: [float(f"{float(v):.6g}") for v in xs] for key, xs in parts.items()}
    return found


def errors(name: str, draws: object) -> tuple[float, float]:
    """The worst mean, in sds, and the worst sd, as a fraction, beyond two of NUTS's own errors."""
    means, sds = [], []
    for variable, known in json.loads(REFERENCES.read_text())[name].items():
        x = draws[variable].to_numpy().reshape(-1, len(known["sd"]))
        for found, own, key in ((means, x.mean(axis=0), "mean"), (sds, x.std(axis=0), "sd")):
            beyond = np.abs(own - known[key]) - 2 * np.array(known[f"{key}_error"])
            found.append(np.max(beyond / known["sd"]))
    return max(0, *means), max(0, *sds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(mixed_models.MODELS))
    parser.add_argument("--nuts", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for name in options.names:
        start = time.perf_counter()
        if options.nuts:
            known = json.loads(REFERENCES.read_text()) if REFERENCES.exists() else {}
            REFERENCES.write_text(json.dumps(known | {name: _reference(name)}) + "\n")
            print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)
            continue
        idata = pv.sample(
            model=mixed_models.build(name), random_seed=options.seed, progressbar=False
        )
        seconds, (mean, sd) = time.perf_counter() - start, errors(name, idata.posterior)
        how = (
            f"{idata.calibration.attrs['method']}, {int(idata.calibration['draws_per_row'])} points"
        )
        print(f"{name:<18} mean {mean:.2f} sd, sd {sd:.0%}, {seconds:.0f} s, {how}", flush=True)


if __name__ == "__main__":
    main()

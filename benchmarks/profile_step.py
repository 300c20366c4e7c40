"""Where a compiled step spends its time: ``python -m benchmarks.profile_step dense``.

The name ``evidence`` profiles `log_evidence` with 5,000 draws, and gives times per row.
"""

import gzip
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax

from benchmarks.steps import STEPS
from benchmarks.workloads import work


def _compiled(name: str) -> tuple[Callable[[], object], int]:
    """A call that is ready to run, and the number of steps or rows in it."""
    if name == "evidence":
        job, n = work("dense"), 260
        approx = job.fit(500)
        approx.log_evidence(job.data[:2], 5000, method="importance")
        return lambda: approx.log_evidence(job.data[:n], 5000, method="importance"), n
    n = min(STEPS[name], 200)
    approx = work(name).fit(n)
    return lambda: approx.refine(n, progressbar=False), n


def main(name: str) -> None:
    run, n = _compiled(name)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            run()
        with gzip.open(next(Path(folder).rglob("perfetto_trace.json.gz"))) as file:
            events = json.load(file)["traceEvents"]
    spent = Counter()
    for event in events:
        op = event.get("args", {}).get("hlo_op", "while")
        if not op.startswith(("while", "call")):
            spent[op] += event["dur"] / n / 1000
    print(f"{spent.total():.3f} ms in {len(spent)} kernels")
    for op, ms in spent.most_common(20):
        print(f"{ms:8.3f} ms  {op}")


if __name__ == "__main__":
    main(sys.argv[1])

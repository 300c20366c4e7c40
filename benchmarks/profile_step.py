"""Where a compiled step spends its time: ``python -m benchmarks.profile_step dense``."""

import gzip
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import jax

from benchmarks.steps import STEPS
from benchmarks.workloads import work


def main(name: str) -> None:
    n = min(STEPS[name], 200)
    approx = work(name).fit(n)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            approx.refine(n, progressbar=False)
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

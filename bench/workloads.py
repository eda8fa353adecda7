"""Plan Tarnawski et al.'s workloads with placement_bench, and print a table of the results.

usage: ./dev exec python bench/workloads.py FOLDER [SCORER.py]

FOLDER holds latency/*.json and throughput/*.json, which are copies of graphs in latency-inputs and throughput-inputs of
the repository msr-fiddle/dnn-partitioning. docs/benchmarks.md lists the files.

SCORER.py is yours to write. It defines score(objective, workload, split), which gets a graph and placement_bench's
output as parsed JSON, and returns the split's value. Without it, the values are placement_bench's own.

Times are of the whole process, and the median of three runs.
"""

import json
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    score = runpy.run_path(sys.argv[2])["score"] if len(sys.argv) == 3 else None
    for objective in ("throughput", "latency"):
        print(f"| {objective} | nodes | value | lower bound | seconds |\n" + "| --- " * 5 + "|")
        ratios = []
        for path in sorted(Path(sys.argv[1], objective).glob("*.json")):
            seconds = []
            for _ in range(3):
                start = time.perf_counter()
                done = subprocess.run(["placement_bench", objective, path], capture_output=True, check=True)
                seconds.append(time.perf_counter() - start)
            workload, split = json.loads(path.read_text()), json.loads(done.stdout)
            value = score(objective, workload, split) if score else split["value"]
            bound = split["lower_bound"]
            ratios.append(value / bound)
            middle = statistics.median(seconds)
            print(f"| {path.stem} | {len(workload['nodes'])} | {value:.4f} | {bound:.4f} | {middle:.2f} |", flush=True)
        print(f"value over bound, geometric mean: {statistics.geometric_mean(ratios):.4f}\n")


if __name__ == "__main__":
    main()

"""The cost of one AllSum inside a model, with the end of a segment and the trip through the host.

python bench/collectives.py [RANKS ...] [--backend mpi] starts the ranks on 127.0.0.1.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from onnx import helper

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import harness
import ranks
from onnxruntime_ep_mlx import distributed

SUMS, HIDDEN, RUNS = 160, 8192, 7  # a token of Llama 3 70B


def measure() -> None:
    group, nodes = distributed.init(), []
    for i in range(SUMS):
        nodes.append(harness.node("Neg", f"x{i}", f"part{i}"))
        nodes.append(harness.node("AllSum", f"part{i}", f"x{i + 1}", domain="mlx.distributed"))
    feed = {"x0": np.zeros((1, 1, HIDDEN), np.float16)}
    model = harness.model(nodes, [feed], f"x{SUMS}")
    model.opset_import.append(helper.make_opsetid("mlx.distributed", 1))
    session, times = harness.session(model), []
    for _ in range(RUNS + 2):
        start = time.perf_counter()
        session.run(None, feed)
        times.append((time.perf_counter() - start) * 1e3)
    if not group.rank:
        token = statistics.median(times[2:])
        print(f"{group.size} ranks on {harness.DEVICE}: {token / SUMS:.3f} ms a sum, {token:.0f} ms a token")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", metavar="RANKS", type=int, nargs="*", default=[1, 2, 4, 8])
    parser.add_argument("--backend", choices=ranks.LAUNCHERS, default="ring")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        ranks.LAUNCHERS[arguments.backend](size, measure)

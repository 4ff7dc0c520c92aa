"""The cost of one sum: alone, and in a model, where it ends a segment and goes through the host.

python bench/collectives.py [RANKS ...] [--backend mpi] starts the ranks on 127.0.0.1.
"""

import argparse
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from onnx import helper

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import harness
import ranks
from onnxruntime_ep_mlx import distributed

SUMS, HIDDEN = 160, 8192  # a token of Llama 3 70B


def milliseconds(call: Callable[[], object], times: int) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=times)) * 1e3


def measure() -> None:
    group, nodes = distributed.init(), []
    for i in range(SUMS):
        nodes.append(harness.node("Neg", f"x{i}", f"part{i}"))
        nodes.append(harness.node("AllSum", f"part{i}", f"x{i + 1}", domain="mlx.distributed"))
    feed = {"x0": np.zeros((1, 1, HIDDEN), np.float16)}
    model = harness.model(nodes, [feed], f"x{SUMS}")
    model.opset_import.append(helper.make_opsetid("mlx.distributed", 1))
    session = harness.session(model)
    bare = milliseconds(lambda: group.all_sum(feed["x0"]), 300)
    inside = milliseconds(lambda: session.run(None, feed), 7) / SUMS
    if not group.rank:
        print(f"{group.size} ranks: {bare:.3f} ms a sum, {inside:.3f} ms in a model on {harness.DEVICE}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", metavar="RANKS", type=int, nargs="*", default=[1, 2, 4, 8])
    parser.add_argument("--backend", choices=ranks.LAUNCHERS, default="ring")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        ranks.LAUNCHERS[arguments.backend](size, measure)

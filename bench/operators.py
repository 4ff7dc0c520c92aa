"""Time each operator family beside the CUDA provider: `python operators.py [CASE-PATTERN ...]`.

A time is the median of a run whose tensors stay on the GPU, so that of a small case is mostly the launch
and the wait. The CUDA provider has its default options: its float32 products are TF32, and what it has no
kernel for runs on the CPU. `error` is our relative distance from its results.
"""

import argparse
import fnmatch
import json
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
from operator_cases import all_cases
from operator_notation import MICROSOFT, Case, Drawn
from score import CUDA, DEVICES, MLX, MOST_ERROR, distance, open_session, register, seconds
from workloads import Feeds

from onnx import helper, numpy_helper

RUNNERS: dict[str, tuple[str, dict[str, str]]] = {
    "cuda": (CUDA, {}),
    "cuda-exact": (CUDA, {"use_tf32": "0"}),
    "mlx-tf32": (MLX, {"precision": "tf32"}),
    "mlx": (MLX, {}),
}
AT_ONCE = 24  # cases that are prepared together, and so share the GPU's memory
COMPARED = 2**18  # elements of each result, evenly spread
MOST_RATIO = 1.5

Run = Callable[[], object]
Prepared = tuple[dict[str, Run], float]


def build(case: Case) -> tuple[bytes, Feeds]:
    feeds, constants = {}, []
    for seed, operand in enumerate(case.operands):
        name = f"x{seed}"
        if isinstance(operand, Drawn) and not operand.constant:
            feeds[name] = operand.draw(seed)
        elif operand is not None:
            value = operand.draw(seed) if isinstance(operand, Drawn) else operand
            constants.append(numpy_helper.from_array(value, name))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in feeds.items()
    ]
    outputs = list(map(helper.make_empty_tensor_value_info, case.nodes[-1].output))
    graph = helper.make_graph(case.nodes, case.name, inputs, outputs, constants)
    opsets = [helper.make_opsetid("", case.opset), helper.make_opsetid(MICROSOFT, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return model.SerializeToString(), feeds


def bind(runner: str, built: tuple[bytes, Feeds]) -> tuple[Run, list[np.ndarray]]:
    """A run on device tensors, and a sample of the results."""
    (provider, options), (model, feeds) = RUNNERS[runner], built
    session = open_session(model, provider, options, {"session.intra_op.allow_spinning": "0"})
    results, binding = session.run(None, feeds), session.io_binding()
    for name, value in feeds.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(value, *DEVICES[provider]))
    for output, value in zip(session.get_outputs(), results, strict=True):
        binding.bind_ortvalue_output(output.name, ort.OrtValue.ortvalue_from_numpy(value, *DEVICES[provider]))
    samples = [each.ravel()[:: each.size // COMPARED | 1].copy() for each in results]
    return partial(session.run_with_iobinding, binding), samples


def error_of(name: str, ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    """Of random draws, only the size and the spread compare."""
    if "-random-" in name:
        ours, theirs = ([np.array([np.abs(each[0]).mean(), each[0].std()])] for each in (ours, theirs))
    return distance(ours, theirs)


def prepare(runners: list[str], cases: dict[str, Case]) -> dict[str, Prepared]:
    """Our kernels compile side by side. The peer fails to plan convolutions beside other threads."""
    bound = {}
    with ThreadPoolExecutor(AT_ONCE // 2) as pool:
        built = list(pool.map(build, cases.values()))
        for runner in runners:
            each = pool.map if RUNNERS[runner][0] == MLX else map
            bound[runner] = list(each(partial(bind, runner), built))
    return {
        name: (
            {runner: bound[runner][i][0] for runner in runners},
            error_of(name, bound[runners[-1]][i][1], bound[runners[0]][i][1]),
        )
        for i, name in enumerate(cases)
    }


def microseconds(run: Run, budget: float = 0.003) -> float:
    once = min(seconds(run) for _ in range(3))
    return 1e6 * statistics.median([once, *(seconds(run) for _ in range(int(min(budget / once, 100))))])


def measure(prepared: dict[str, Prepared]) -> dict[str, dict[str, float]]:
    return {
        name: {runner: microseconds(run) for runner, run in runs.items()} | {"error": error}
        for name, (runs, error) in prepared.items()
    }


def report(name: str, row: dict[str, float], runners: list[str]) -> None:
    ratio = row[runners[-1]] / row[runners[0]]
    marks = " SLOW" * (ratio > MOST_RATIO) + " WRONG" * (not row["error"] < MOST_ERROR)
    times = "".join(f"{row[runner]:10.1f}" for runner in runners)
    print(f"{name:32}{times}{ratio:8.2f}{row['error']:9.1e}{marks}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument(
        "--runners", default="cuda,mlx", help=f"of {list(RUNNERS)}; the ratio is last to first"
    )
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    runners, cases, table = options.runners.split(","), all_cases(), {}
    names = [name for name in cases if any(fnmatch.fnmatch(name, each) for each in options.patterns)]
    os.environ |= {"ONNXRUNTIME_EP_MLX_DEVICE": "gpu", "ONNXRUNTIME_EP_MLX_DEVICE_TENSORS": "1"}
    ort.set_default_logger_severity(3)
    register()
    print(f"{'us':32}", *(f"{runner:>9}" for runner in runners), "  ratio    error")
    for start in range(0, len(names), AT_ONCE):
        chosen = {name: cases[name] for name in names[start : start + AT_ONCE]}
        table |= measure(prepare(runners, chosen))
        for name in chosen:
            report(name, table[name], runners)
    if options.json:
        options.json.write_text(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()

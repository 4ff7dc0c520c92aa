"""`ort-mlx doctor --self-test`: each fused lowering on this machine's GPU, against its decomposition.

What MLX computes in the same way with enable_compile=0 is compared with ONNX Runtime's CPU provider.
The report holds no path and no name of the user's.
"""

import os
import platform
import re
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnx import TensorProto, helper, numpy_helper

from .. import InferenceSession, __version__, status
from .._session import CPU, runtime
from . import common
from .self_test_cases import MICROSOFT, TYPES, Case, cases, node

# Of the largest difference, as a share of the largest result.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}


@dataclass
class Outcome:
    name: str
    type: str
    against: str
    ok: bool = False
    calls: list[str] = field(default_factory=list)
    error: float | None = None
    failure: str | None = None


def build(case: Case, type_name: str) -> tuple[bytes, dict[str, Any]]:
    """The model takes and gives float32, and computes in the named type."""
    random = np.random.default_rng(zlib.crc32(case.name.encode()))
    casts, feed, weights = [], {}, []
    for name, value in {**case.inputs, **case.weights}.items():
        array = random.standard_normal(value, np.float32) if isinstance(value, tuple) else value
        is_float = array.dtype == np.float32
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        if name in case.weights:
            dtype = helper.tensor_dtype_to_np_dtype(TYPES[type_name]) if is_float else array.dtype
            weights.append(numpy_helper.from_array(array.astype(dtype), name))
        elif is_float:
            casts.append(node("Cast", f"{name}_float", name, to=TYPES[type_name]))
            feed[f"{name}_float"] = array
        else:
            feed[name] = array
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    last = [node("Cast", name, f"{name}_result", to=TensorProto.FLOAT) for name in case.outputs.split()]
    outputs = [helper.make_empty_tensor_value_info(each.output[0]) for each in last]
    graph = helper.make_graph([*casts, *case.nodes, *last], "case", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feed


def compute(model: bytes, feed: dict[str, Any], **options: object) -> Any:
    """On this provider, or with no options on ONNX Runtime's."""
    settings = common.quiet_settings()
    settings.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    if not options:
        return runtime().InferenceSession(model, settings, providers=[CPU]).run(None, feed)
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return InferenceSession(model, settings, precision="exact", device_tensors=False, **options).run(
        None, feed
    )


def difference(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {actual.shape}, not {expected.shape}")
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        raise ValueError("the result is not finite")
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def check(case: Case, type_name: str, backend: str) -> Outcome:
    device = "cpu" if backend == "cpu" else "gpu"
    on_metal = backend == "metal" or "ONNXRUNTIME_EP_MLX_TEST_METAL_EMULATOR" in os.environ
    outcome = Outcome(case.name, type_name, "decomposition" if case.is_fused else "ONNX Runtime")
    try:
        model, feed = build(case, type_name)
        with tempfile.TemporaryDirectory() as folder:
            dump = Path(folder, "ir.txt")
            actual = compute(model, feed, device=device, enable_compile=True, dump_ir=dump)
            outcome.calls = sorted(set(re.findall(r"= native ([a-z]\w+)", dump.read_text())))
        # On CUDA, MLX would take seconds to compile each decomposition.
        plain = {"device": "cpu" if backend == "cuda" else device, "enable_compile": False}
        oracle = plain if case.is_fused else {}
        if on_metal and case.metal_kernel and case.metal_kernel not in outcome.calls:
            raise ValueError(f"the kernel {case.metal_kernel} has failed its first check, and is not used")
        outcome.error = max(map(difference, actual, compute(model, feed, **oracle)))
        outcome.ok = outcome.error <= TOLERANCES[type_name]
    except Exception as error:
        outcome.failure = " ".join(str(error).split())
    return outcome


def print_report(facts: dict[str, str], outcomes: list[Outcome]) -> None:
    """As Markdown."""
    failed = [each for each in outcomes if not each.ok]
    print(f"### ort-mlx self-test: {len(outcomes) - len(failed)} of {len(outcomes)} checks pass\n")
    print(*(f"- {name}: {value}" for name, value in facts.items()), sep="\n")
    print("\n| result | check | type | against | Metal's fast paths | error |\n|---|---|---|---|---|---|")
    for each in sorted(outcomes, key=lambda each: each.ok):
        error = f"{each.error:.1e}" if each.failure is None else each.failure.replace("|", r"\|")
        cells = [
            "ok" if each.ok else "**FAILS**",
            each.name,
            each.type,
            each.against,
            ", ".join(each.calls),
            error,
        ]
        print(f"| {' | '.join(cells)} |")
    if failed:
        print("\nPlease put this report in a bug. The option enable_compile=0 turns the fused lowerings off.")


def run(as_json: bool) -> int:
    found = status()
    if found.warning:
        raise RuntimeError(f"no GPU can be used: {found.warning}")
    facts = {
        "provider": __version__,
        "ONNX Runtime": runtime().__version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
        "device": f"{found.device_name} ({found.backend})"
        if found.gpu_active
        else "the CPU; no GPU was tested",
    }

    def check_types(case: Case) -> list[Outcome]:
        common.progress(case.name)  # the last of these name a check that brings the process down
        return [check(case, each, found.backend) for each in case.types]

    # On CUDA most of the time goes into compiling kernels. Elsewhere one thread does all the work.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16) if found.backend == "cuda" else 1) as pool:
        outcomes = [each for some in pool.map(check_types, cases()) for each in some]
    well = all(each.ok for each in outcomes)
    if as_json:
        common.print_json({"ok": well, **facts, "checks": [asdict(each) for each in outcomes]})
    else:
        print_report(facts, outcomes)
    return int(not well)

"""`ort-mlx doctor --self-test`: each fused lowering against its decomposition, on this machine's GPU.

What MLX computes in the same way with enable_compile=0 is compared with ONNX Runtime's CPU provider.
The report holds no path and no name of the user's.
"""

import platform
import re
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnx import TensorProto, helper, numpy_helper

from .. import InferenceSession, __version__, status
from .._session import CPU, runtime
from . import common

TYPES = {"float32": TensorProto.FLOAT, "float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}
# Of the largest difference, as a share of the largest result.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}
MICROSOFT = "com.microsoft"


@dataclass
class Case:
    """Nodes that compute `y`. A tuple stands for normal numbers of that shape."""

    name: str
    nodes: list[Any]
    inputs: dict[str, Any]
    weights: dict[str, Any] = field(default_factory=dict)
    types: tuple[str, ...] = tuple(TYPES)
    is_fused: bool = True


@dataclass
class Outcome:
    name: str
    type: str
    against: str
    ok: bool = False
    calls: list[str] = field(default_factory=list)
    error: float | None = None
    failure: str | None = None


def node(op: str, inputs: str, output: str = "y", /, **attributes: Any) -> Any:
    return helper.make_node(op, inputs.split(), [output], **attributes)


def row_cases() -> Iterator[Case]:
    for width in (70, 5000):
        x, vectors = {"x": (2, 5, width)}, {"s": (width,), "b": (width,)}
        yield Case(f"layer norm of {width}", [node("LayerNormalization", "x s b")], x, vectors)
        yield Case(f"RMS norm of {width}", [node("RMSNormalization", "x s")], x, {"s": (width,)})
        yield Case(
            f"softmax of {width}", [node("Softmax", "x")], x, types=("float32", "float16"), is_fused=False
        )
    chain = [node("Mul", "x s", "a"), node("Tanh", "a", "b"), node("Less", "b z", "c")]
    chain += [node("Erf", "x", "d"), node("Where", "c d b", "e"), node("Sigmoid", "e")]
    yield Case("elementwise chain", chain, {"x": (3, 7, 33), "z": (7, 1)}, {"s": (33,)})
    terms: dict[str, Any] = {f"x{i}": (5, 9) for i in range(40)}
    yield Case("sum of 40 tensors", [node("Sum", " ".join(terms))], terms, types=("float32",))


def product_cases(random: np.random.Generator) -> Iterator[Case]:
    for rows in (1, 70):
        nodes = [node("MatMul", "x w", "p"), node("Add", "p b")]
        yield Case(f"linear of {rows} by 300", nodes, {"x": (rows, 300)}, {"w": (300, 130), "b": (130,)})
    for bits, block, depth, has_zeros in [
        (4, 32, 512, False),
        (4, 16, 200, True),
        (8, 128, 256, True),
        (2, 256, 300, True),
    ]:
        width, blocks = 72, -(-depth // block)
        weights = {
            "w": random.integers(0, 256, (width, blocks, block * bits // 8), np.uint8),
            "s": random.random((width, blocks), np.float32) / 2**bits,
        }
        if has_zeros:
            weights["z"] = random.integers(0, 256, (width, -(-blocks * bits // 8)), np.uint8)
        sizes = {"K": depth, "N": width, "bits": bits, "block_size": block}
        nodes = [node("MatMulNBits", f"x {' '.join(weights)}", domain=MICROSOFT, **sizes)]
        for rows in (1, 70):
            yield Case(
                f"{bits}-bit linear, block {block}, {rows} by {depth}", nodes, {"x": (rows, depth)}, weights
            )
    forms: list[tuple[str, tuple[int, ...], dict[str, Any]]] = [
        ("3x3", (32, 32, 3, 3), {"pads": [1] * 4}),
        ("depthwise", (32, 1, 3, 3), {"group": 32, "strides": [2, 2]}),
        ("grouped and dilated", (16, 8, 3, 2), {"group": 4, "dilations": [2, 1], "pads": [0, 1, 2, 0]}),
        ("1D", (24, 32, 5), {"dilations": [3]}),
        ("1D depthwise, padded at the end", (32, 1, 4), {"group": 32, "pads": [0, 3]}),
    ]
    for name, weight, settings in forms:
        x, both = {"x": (2, 32, *[19] * (len(weight) - 2))}, {"w": weight, "b": weight[:1]}
        yield Case(
            f"convolution, {name}",
            [node("Conv", "x w b", **settings)],
            x,
            both,
            ("float32", "float16"),
            False,
        )


def attention_cases(random: np.random.Generator) -> Iterator[Case]:
    for size, queries, keys in [(64, 1, 70), (128, 2, 4200), (64, 70, 70), (40, 33, 50)]:
        inputs: dict[str, Any] = {
            "q": (3, 4, queries, size),
            "k": (3, 2, keys, size),
            "v": (3, 2, keys, size),
        }
        name = f"attention, head size {size}, {queries} by {keys}"
        yield Case(name, [node("Attention", "q k v", is_causal=int(queries == keys))], inputs)
        # Padding as exporters write it. Two rows see nothing, and give a mean and zeros.
        mask = np.where(random.random((3, 1, queries, keys)) < 0.3, -np.inf, 0).astype(np.float32)
        mask[0, :, -1], mask[1, :, -1] = -3e38, -np.inf
        yield Case(f"{name}, masked", [node("Attention", "q k v m")], {**inputs, "m": mask})


def primitive_cases(random: np.random.Generator) -> Iterator[Case]:
    """Those for which Metal has no kernel, or one with another meaning."""
    places = random.integers(0, 9, (200, 1))
    integers = {name: random.integers(-(2**20), 2**20, (rows, 3)) for name, rows in (("x", 9), ("u", 200))}
    scatter = [node("ScatterND", "x i u", reduction="add")]
    wide = [node("Cast", "x", "a", to=TensorProto.DOUBLE), node("Mul", "a a")]
    pairs = {"a": random.integers(-999, 999, 64), "b": random.choice([-7, -1, 3, 50], 64)}
    forms: list[tuple[str, list[Any], dict[str, Any]]] = [
        ("scatter of floats", scatter, {"x": (9, 3), "i": places, "u": (200, 3)}),
        ("scatter of int64", scatter, {**integers, "i": places}),
        ("float64", wide, {"x": (4, 9)}),
        ("integer division", [node("Div", "a b")], pairs),
        ("float remainder", [node("Mod", "a b", fmod=1)], {"a": (64,), "b": (64,)}),
        ("an input read in place", [node("Neg", "x")], {"x": random.random(100_003, np.float32)[4:]}),
    ]
    for name, nodes, inputs in forms:
        yield Case(name, nodes, inputs, types=("float32",), is_fused=False)


def cases() -> list[Case]:
    random = np.random.default_rng(0)
    return [*row_cases(), *product_cases(random), *attention_cases(random), *primitive_cases(random)]


def build(case: Case, type_name: str) -> tuple[bytes, dict[str, Any]]:
    """The model takes and gives float32, and computes in the named type."""
    random = np.random.default_rng(zlib.crc32(case.name.encode()))
    casts, feed, weights = [], {}, []
    for name, value in {**case.inputs, **case.weights}.items():
        array = random.standard_normal(value, np.float32) if isinstance(value, tuple) else value
        is_float = array.dtype == np.float32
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
    nodes = [*casts, *case.nodes, node("Cast", "y", "result", to=TensorProto.FLOAT)]
    graph = helper.make_graph(nodes, "case", inputs, [helper.make_empty_tensor_value_info("result")], weights)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feed


def compute(model: bytes, feed: dict[str, Any], **options: object) -> Any:
    """On this provider, or with no options on ONNX Runtime's."""
    settings = common.quiet_settings()
    settings.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    if not options:
        return runtime().InferenceSession(model, settings, providers=[CPU]).run(None, feed)[0]
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return InferenceSession(model, settings, precision="exact", **options).run(None, feed)[0]


def difference(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape:
        raise ValueError(f"the result has shape {actual.shape}, not {expected.shape}")
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        raise ValueError("the result is not finite")
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def check(case: Case, type_name: str, device: str) -> Outcome:
    outcome = Outcome(case.name, type_name, "decomposition" if case.is_fused else "ONNX Runtime")
    try:
        model, feed = build(case, type_name)
        with tempfile.TemporaryDirectory() as folder:
            dump = Path(folder, "ir.txt")
            actual = compute(model, feed, device=device, enable_compile=True, dump_ir=dump)
            outcome.calls = sorted(set(re.findall(r"= native (\w+)", dump.read_text())))
        oracle = {"device": device, "enable_compile": False} if case.is_fused else {}
        outcome.error = difference(actual, compute(model, feed, **oracle))
        outcome.ok = outcome.error <= TOLERANCES[type_name]
    except Exception as error:
        outcome.failure = " ".join(str(error).split())
    return outcome


def print_report(facts: dict[str, str], outcomes: list[Outcome]) -> None:
    """As Markdown."""
    failed = [each for each in outcomes if not each.ok]
    print(f"### ort-mlx self-test: {len(outcomes) - len(failed)} of {len(outcomes)} checks pass\n")
    print(*(f"- {name}: {value}" for name, value in facts.items()), sep="\n")
    print("\n| result | check | type | against | MLX's fast paths | error |\n|---|---|---|---|---|---|")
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
    outcomes = []
    for case in cases():
        common.progress(case.name)  # the last of these names a check that brings the process down
        outcomes += [check(case, each, "gpu" if found.gpu_active else "cpu") for each in case.types]
    well = all(each.ok for each in outcomes)
    if as_json:
        common.print_json({"ok": well, **facts, "checks": [asdict(each) for each in outcomes]})
    else:
        print_report(facts, outcomes)
    return int(not well)

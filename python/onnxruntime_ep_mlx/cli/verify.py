"""`ort-mlx verify`: compares with the CPU provider, and finds the node at which results part."""

import argparse
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from .. import EP_NAME, InferenceSession, status
from .._inputs import draw_inputs, numpy_type
from .._session import CPU, runtime
from . import common

# Shares of a tensor's largest magnitude.
TOLERANCE, HALF_TOLERANCE = 1e-3, 2e-2
# A value that is made an output cannot be fused away, so only a few are at a time.
PROBES = 16
RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def add_command(commands: Any) -> None:
    summary = "compare with the CPU provider, and name the first node that diverges"
    parser = common.add_model_parser(commands, "verify", summary)
    meaning = f"as a share of a tensor's largest magnitude ({TOLERANCE}; {HALF_TOLERANCE} for float16)"
    parser.add_argument("--tolerance", type=float, help=meaning)
    parser.set_defaults(run=run)


def difference(actual: Any, wanted: Any, is_output: bool = True) -> float:
    """As a share of the largest magnitude. It is infinite for other shapes, integers or NaNs.

    Inside the model, bytes may be one step apart, as a quantizer's rounding can fall either way.
    """
    import numpy as np

    if actual.shape != wanted.shape:
        return math.inf
    if wanted.dtype.name in ("int8", "uint8") and not is_output:
        return float(np.abs(actual.astype(int) - wanted).max(initial=1) - 1) / 255
    if wanted.dtype.kind != "f":
        return 0.0 if np.array_equal(actual, wanted) else math.inf
    finite = np.isfinite(wanted) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    actual, wanted = actual[finite].astype(np.float64), wanted[finite].astype(np.float64)
    return float(np.abs(actual - wanted).max(initial=0) / np.abs(wanted).max(initial=1e-6))


def follow_links(model: Any, path: Path) -> None:
    """Names weights' files from the model's real folder: the hub's cache holds links to both."""
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = os.path.relpath((path.parent / entry.value).resolve(), path.resolve().parent)


class Comparison:
    """One model and one feed, on both providers."""

    def __init__(self, path: Path, arguments: argparse.Namespace) -> None:
        import onnx

        self.path, self.arguments = path, arguments
        self.options = common.options_that_compute(arguments)
        self.given, self.feed = common.given_inputs(arguments), dict[str, Any]()
        try:
            self.model = onnx.load(path, format="protobuf", load_external_data=False)
        except Exception as error:
            raise ValueError(f"{path} is not an ONNX model: {error}") from error
        follow_links(self.model, path)
        self.outputs = [each.name for each in self.model.graph.output]

    def _settings(self) -> Any:
        settings = common.quiet_settings()
        settings.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self.path.resolve().parent)
        )
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return settings

    def _sessions(self, names: list[str]) -> tuple[Any, Any]:
        outputs = self.model.graph.output
        del outputs[len(self.outputs) :]
        for name in dict.fromkeys(names).keys() - self.outputs:
            outputs.add(name=name)
        source, plain = self.model.SerializeToString(), self._settings()
        plain.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
        ours = InferenceSession(source, self._settings(), **self.options)
        if not any(part.ep_name == EP_NAME for part in ours.get_provider_graph_assignment_info()):
            raise RuntimeError("the provider takes none of the model; `ort-mlx explain` says why")
        return ours, runtime().InferenceSession(source, plain, [CPU])

    def measure(self, names: list[str]) -> dict[str, tuple[float, bool]]:
        """For each of these values that is an array: its difference, and whether that is tolerable."""
        ours, theirs = self._sessions(names)
        self.feed = self.feed or draw_inputs(theirs, self.given, dict(self.arguments.dim))
        names = [each.name for each in theirs.get_outputs() if each.name in names and numpy_type(each)]
        if not names:
            return {}
        expected, measured = common.run_model(theirs, self.feed, names), {}
        for name, actual, wanted in zip(names, ours.run(names, self.feed), expected, strict=True):
            usual = HALF_TOLERANCE if wanted.dtype.name == "float16" else TOLERANCE
            error = difference(actual, wanted, name in self.outputs)
            measured[name] = (
                error,
                error <= (usual if self.arguments.tolerance is None else self.arguments.tolerance),
            )
        return measured


def operands(node: Any) -> Iterator[str]:
    """Its inputs, and every name that its bodies read."""
    yield from node.input
    for attribute in node.attribute:
        yield from (each.name for each in attribute.g.output)
        for inner in attribute.g.node:
            yield from operands(inner)


def ancestors(parents: list[set[int]], nodes: Iterable[int]) -> set[int]:
    found: set[int] = set()
    waiting = list(nodes)
    while waiting:
        new = parents[waiting.pop()] - found
        found |= new
        waiting += new
    return found


def find_culprit(parents: list[set[int]], suspect: int, diverging: Callable[[list[int]], list[int]]) -> int:
    """A node that diverges while those that feed it do not. `suspect` is known to diverge."""
    right: set[int] = set()
    while True:
        # What lies behind a right value is probably right too. As a Shape or a Relu can hide a
        # fault, the suspect's own operands are always looked at in the end.
        unseen = sorted(ancestors(parents, [suspect]) - right - ancestors(parents, right))
        probes = unseen[:: math.ceil(len(unseen) / PROBES)] if unseen else sorted(parents[suspect] - right)
        if not probes:
            return suspect
        wrong = diverging(probes)
        right |= set(probes) - set(wrong)
        suspect = min(wrong, default=suspect)


def locate(comparison: Comparison, output: str) -> dict[str, str]:
    nodes = comparison.model.graph.node
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    parents = [
        {producers[name] for name in operands(node) if name in producers} - {i}
        for i, node in enumerate(nodes)
    ]

    def diverging(probes: list[int]) -> list[int]:
        common.progress(f"Looking at {len(probes)} of nodes {probes[0]} to {probes[-1]}...")
        measured = comparison.measure([name for index in probes for name in nodes[index].output if name])
        return [producers[name] for name, (_, matches) in measured.items() if not matches]

    culprit = nodes[find_culprit(parents, producers[output], diverging)]
    return {"name": culprit.name or culprit.output[0], "operator": culprit.op_type}


def print_advice(node: dict[str, str]) -> None:
    print(common.printable(f"The first node that diverges is '{node['name']}' ({node['operator']})."))
    if node["operator"].startswith(RANDOM):
        print("It draws random numbers, which differ between providers.")
    else:
        print("If `-o enable_compile=0` matches, a fused kernel that ends there is at fault.")
        print("A node that rounds or compares may only be magnifying a small difference before it.")


def run(arguments: argparse.Namespace) -> int:
    comparison = Comparison(common.find_model(arguments.model), arguments)
    measured = comparison.measure(comparison.outputs)
    if not measured:
        raise ValueError("none of the model's outputs is an array of numbers, so there is nothing to compare")
    wrong = [name for name, (_, matches) in measured.items() if not matches]
    node = locate(comparison, wrong[0]) if wrong else None
    device = status(**comparison.options).device_name
    if arguments.json:
        errors = {name: error if math.isfinite(error) else None for name, (error, _) in measured.items()}
        common.print_json({"device": device, "matches": not wrong, "errors": errors, "node": node})
        return int(bool(wrong))
    print(f"MLX on {device} {'DIFFERS from' if wrong else 'matches'} ONNX Runtime's CPU provider.")
    rows = [
        (name, f"{error:.1e}", "" if matches else "DIFFERS") for name, (error, matches) in measured.items()
    ]
    skipped = [(name, "-", "not compared") for name in comparison.outputs if name not in measured]
    common.print_table([("output", "difference", ""), *rows, *skipped])
    if node:
        print_advice(node)
    else:
        common.suggest(arguments, "bench", "time it")
    return int(bool(wrong))

"""`ort-mlx explain`: what runs where, and why not."""

import argparse
from collections import Counter
from typing import Any

from .. import Explanation, explain, status
from . import common


def add_command(commands: Any) -> None:
    common.add_model_parser(commands, "explain", "say what runs where, and why not").set_defaults(run=run)


def print_declined(found: Explanation) -> None:
    counts = Counter((each.operator, each.reason) for each in found.declined)
    examples = {(each.operator, each.reason): each.node for each in reversed(found.declined)}
    print("\nLeft to ONNX Runtime:")
    rows = [(count, kind[0], examples[kind], kind[1]) for kind, count in counts.most_common()]
    common.print_table([("nodes", "operator", "the first", "reason"), *rows])


def run(arguments: argparse.Namespace) -> int:
    options = common.options_that_compute(arguments)
    device = status(**options).device_name
    inputs, dims = common.given_inputs(arguments), dict(arguments.dim)
    model = common.find_model(arguments.model)
    found = explain(model, common.quiet_settings(), inputs=inputs, dims=dims, **options)
    if arguments.json:
        rows = {name: [each._asdict() for each in getattr(found, name)] for name in ("declined", "kernels")}
        common.print_json({"device": device, **vars(found), **rows})
        return int(found.error is not None)
    total, parts = found.claimed + len(found.declined), "partition" + "s" * (found.partitions != 1)
    print(f"MLX on {device} takes {found.claimed} of {total} nodes, in {found.partitions} {parts}.")
    if options["device"] == "cpu":
        print("That is with device=cpu. Without a GPU, the default leaves a model to ONNX Runtime.")
    if found.declined:
        print_declined(found)
    if found.kernels:
        print(f"\n{len(found.kernels)} kernels:")
        counts = Counter(each.name for each in found.kernels)
        common.print_table([(count, name) for name, count in counts.most_common()])
    if found.error:
        raise RuntimeError(f"the model does not run: {found.error}")
    common.suggest(arguments, "verify", "check its results")
    return 0

"""`ort-mlx bench`: latency and start-up, beside every installed provider that works."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

from .. import EP_NAME, InferenceSession, status
from .._inputs import draw_inputs
from .._peers import working_gpu_providers
from .._session import CPU, runtime
from . import common

# A GPU replays a shape from its third run on.
WARM_UP, FEWEST_RUNS, MOST_RUNS = 3, 3, 1000


def add_command(commands: Any) -> None:
    parser = common.add_model_parser(commands, "bench", "time the model beside every installed provider")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to run each provider (1)")
    parser.set_defaults(run=run)


def measure(
    open_session: Callable[[Any], Any], arguments: argparse.Namespace, given: dict[str, Any]
) -> dict[str, Any]:
    settings = common.quiet_settings()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    start = time.perf_counter()
    session = open_session(settings)
    load = time.perf_counter() - start
    feed = draw_inputs(session, given, dict(arguments.dim))
    start = time.perf_counter()
    common.run_model(session, feed)
    first = time.perf_counter() - start
    fitting = 1e3 * arguments.seconds / common.median_ms(session, feed, WARM_UP)
    runs = int(min(MOST_RUNS, max(FEWEST_RUNS, fitting)))
    parts = session.get_provider_graph_assignment_info()
    return {
        "load_ms": 1e3 * load,
        "first_run_ms": 1e3 * first,
        "median_ms": common.median_ms(session, feed, runs),
        "runs": runs,
        "cpu_provider_nodes": sum(len(part.get_nodes()) for part in parts if part.ep_name == CPU),
        "shapes": {name: list(value.shape) for name, value in feed.items()},
    }


def table_row(provider: str, result: dict[str, Any]) -> tuple[object, ...]:
    if "error" in result:
        return provider, "-", "-", "-", "-", result["error"]
    left = result["cpu_provider_nodes"]
    note = f"leaves {left} nodes to the CPU provider" if left and provider != CPU else ""
    times = (f"{result[name]:.3f}" for name in ("median_ms", "load_ms", "first_run_ms"))
    return provider, *times, result["runs"], note


def run(arguments: argparse.Namespace) -> int:
    model, options = common.find_model(arguments.model), common.options_that_compute(arguments)
    given = common.given_inputs(arguments)
    common.progress(f"Timing {EP_NAME}...")
    results = {EP_NAME: measure(functools.partial(InferenceSession, model, **options), arguments, given)}
    for provider in [*working_gpu_providers(runtime()), CPU]:
        common.progress(f"Timing {provider}...")
        theirs = functools.partial(runtime().InferenceSession, model, providers=[provider], enable_fallback=0)
        try:
            results[provider] = measure(theirs, arguments, given)
        except Exception as error:
            results[provider] = {"error": str(error)}
    device = status(**options).device_name
    if arguments.json:
        common.print_json({"device": device, "providers": results})
        return 0
    shapes = ", ".join(f"{name} {shape}" for name, shape in results[EP_NAME]["shapes"].items())
    print(common.printable(f"MLX is on {device}. The inputs are {shapes}."))
    heading = ("provider", "median ms", "load ms", "first run ms", "runs", "")
    common.print_table([heading, *(table_row(*each) for each in results.items())])
    common.suggest(arguments, "trace", "see where the time goes")
    return 0

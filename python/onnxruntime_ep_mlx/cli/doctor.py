"""`ort-mlx doctor`: what works here, what does not, and the command that mends it."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from .. import InferenceSession, __version__, library_path, register_execution_provider_library, status
from .._inputs import draw_inputs
from .._session import runtime
from . import common

Check = Callable[[], str]
REINSTALL = "Run: pip install --force-reinstall 'onnxruntime-ep-mlx-c{}'"


def add_command(commands: Any) -> None:
    parser = common.add_parser(commands, "doctor", "say what works here, and how to mend the rest")
    parser.add_argument("--self-test", action="store_true", help="check each fused lowering on this GPU")
    parser.set_defaults(run=run)


def check_runtime() -> str:
    register_execution_provider_library()
    return f"{runtime().__version__} loads {library_path()} ({__version__})"


def check_choice() -> str:
    found = status()
    if found.warning:
        raise RuntimeError(found.warning)
    if found.gpu_active or found.policy == "cpu":
        return str(found)
    cause = "there is no NVIDIA GPU, so" if found.policy == "auto" else "so"
    return f"device={found.policy}: {cause} ONNX Runtime keeps models; device=cpu runs them on MLX"


def check_computing(mend: str, **options: object) -> str:
    import numpy as np
    from onnxruntime.datasets import get_example

    settings = common.quiet_settings()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        session = InferenceSession(get_example("sigmoid.onnx"), settings, **options)
        feed = draw_inputs(session, {}, {})
        (result,) = session.run(None, feed)
    except Exception as error:
        raise RuntimeError(f"{error}. {mend}") from error
    if not np.allclose(result, 1 / (1 + np.exp(-next(iter(feed.values())))), atol=1e-5):
        raise RuntimeError(f"a small model gives a wrong result. {mend}")
    return "a small model gives the right result"


def outcome(name: str, check: Check) -> dict[str, Any]:
    try:
        return {"name": name, "ok": True, "detail": check()}
    except Exception as error:
        return {"name": name, "ok": False, "detail": str(error)}


def examine() -> list[dict[str, Any]]:
    """A check is made only if those that it rests on have passed."""
    loads, chooses = outcome("ONNX Runtime", check_runtime), outcome("device", check_choice)
    checks: dict[str, Check] = {}
    if loads["ok"]:
        checks["MLX on the CPU"] = functools.partial(check_computing, REINSTALL.format(""), device="cpu")
    if loads["ok"] and chooses["ok"] and status().gpu_active:
        extra = "[cuda13]" if status().backend == "cuda" else ""
        on_gpu = functools.partial(check_computing, REINSTALL.format(extra), device="gpu")
        checks["kernels on the GPU"] = on_gpu
        checks["MLX on the GPU"] = functools.partial(on_gpu, enable_compile=False)
    return [loads, chooses, *(outcome(*each) for each in checks.items())]


def run(arguments: argparse.Namespace) -> int:
    if arguments.self_test:
        from . import self_test  # it needs onnx, which the other checks do not

        return self_test.run(arguments.json)
    outcomes = examine()
    well = all(each["ok"] for each in outcomes)
    if arguments.json:
        common.print_json({"ok": well, "checks": outcomes})
    else:
        common.print_table(
            ("ok" if each["ok"] else "FAILS", each["name"], each["detail"]) for each in outcomes
        )
        print("\nAll is well. Next: ort-mlx demo" if well else "\nMend what fails, and run this again.")
    return int(not well)

"""Time decoders over contexts, batches and kinds of weight, beside ONNX Runtime's CUDA provider.

    python language.py [CASE-PATTERN ...] [--runners cuda,cuda-graph,mlx] [--json FILE]

A case is MODEL-bB-tT-cC: B sequences each add T tokens, and then hold C. In a `mixed` case one sequence adds
T tokens, and the others one each, at contexts of up to C. Models have two layers and a small vocabulary; the
dense ones are as wide as Llama-3.1-8B, and the mixtures as Qwen3-30B-A3B, with half of its experts.

All tensors are on the device. `cuda-graph` is the CUDA provider with a CUDA graph for each case. `memory` is
what our session and its caches take of the GPU, over the bytes of weights and caches, so nothing else may
run there; it includes the activations of the earlier cases, but not their freed caches, of which the pool
would keep 256 MiB. `error` is our relative distance from the first runner. It needs onnxruntime-gpu.
"""

import argparse
import ctypes
import fnmatch
import functools
import itertools
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import score
from generated import PAGE, Decoder, DecoderGraph

import onnx

DENSE = Decoder(2, 4096, 32, 8, 128, 14336, 4096, positions=32768, is_batched=True)
MIXTURE = replace(DENSE, hidden=2048, kv_heads=4, intermediate=768, experts=64, chosen=8)
MODELS = {
    "int4": DENSE,
    "f16": replace(DENSE, weights="float16"),
    "bf16": replace(DENSE, weights="bfloat16"),
    "qmoe": MIXTURE,
    "moe": replace(MIXTURE, weights="float16"),
    "paged": replace(DENSE, is_paged=True),
}
HOST_INPUTS = {"total", "longest"}
GRAPH_NUMBERS = itertools.count(1)
TO_DEVICE, TO_HOST = 1, 2


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    tokens: int
    context: int
    is_mixed: bool = False

    @property
    def name(self) -> str:
        return f"{self.model}{'-mixed' * self.is_mixed}-b{self.batch}-t{self.tokens}-c{self.context}"


DECODING = [(1, 1, 128), (1, 1, 2048), (1, 1, 32000), (4, 1, 8192), (16, 1, 128), (16, 1, 2048)]
PROMPTS = [(1, 32, 32), (1, 128, 128), (1, 256, 256), (1, 1024, 1024), (4, 512, 512), (1, 512, 32000)]
SOME = [(1, 1, 2048), (16, 1, 2048), (1, 128, 128), (1, 1024, 1024)]
CASES = [
    *(Case("int4", *sizes) for sizes in [*DECODING, (2, 1, 2048), (1, 8, 2048), *PROMPTS, (1, 8192, 8192)]),
    *(Case(model, *sizes) for model in ("f16", "bf16") for sizes in SOME),
    *(Case(model, *sizes) for model in ("qmoe", "moe") for sizes in [SOME[0], (4, 1, 2048), *SOME[1:]]),
    *(Case("paged", *sizes) for sizes in [*DECODING[1:], (1, 1024, 1024), (4, 512, 4096)]),
    Case("paged", 16, 512, 4096, is_mixed=True),
]


@functools.cache
def cudart() -> ctypes.CDLL:
    return ctypes.CDLL("libcudart.so.13")


def copy(to: int, source: int, size: int, direction: int) -> None:
    assert (
        cudart().cudaMemcpy(ctypes.c_void_p(to), ctypes.c_void_p(source), ctypes.c_size_t(size), direction)
        == 0
    )


def free_bytes() -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert cudart().cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value


@functools.cache
def noise(dtype: np.dtype) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(4_000_037, np.float32).astype(dtype)


def lengths(case: Case) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """All inputs but the caches, and the shape of those."""
    c, random = MODELS[case.model], np.random.default_rng(0)
    added, totals = np.full(case.batch, case.tokens), np.full(case.batch, case.context)
    if not c.is_paged:
        feed = {"input_ids": random.integers(0, c.vocabulary, (case.batch, case.tokens))}
        feed |= {"seqlens_k": np.int32(totals - 1), "total": np.int32(totals[:1])}
        return feed, (case.batch, c.kv_heads, case.context, c.head_size)
    if case.is_mixed:
        added[1:], totals[1:] = 1, random.integers(1, case.context, case.batch - 1)
    table = random.permutation(case.batch * -(-case.context // PAGE)).reshape(case.batch, -1)
    feed = {"input_ids": random.integers(0, c.vocabulary, added.sum()), "last": added.cumsum() - 1}
    feed |= {"bounds": np.int32([0, *added.cumsum()]), "cached": np.int32(totals - added)}
    feed |= {"table": np.int32(table), "longest": np.int32([case.tokens, case.context])}
    return feed, (table.size, PAGE, c.kv_heads, c.head_size)


class Step:
    """One case, bound to a session. Calling it runs it."""

    def __init__(self, session: ort.InferenceSession, case: Case, has_graph: bool = False) -> None:
        self.session, self.binding, self.values = session, session.io_binding(), []
        self.device, self.dtype = score.DEVICES[session.get_providers()[0]], MODELS[case.model].dtype
        self.options = ort.RunOptions() if has_graph else None  # empty ones cost 20 us a run
        if has_graph:
            self.options.add_run_config_entry("gpu_graph_id", str(next(GRAPH_NUMBERS)))
        feed, cache_shape = lengths(case)
        for name, array in feed.items():
            if name in HOST_INPUTS:
                self.binding.bind_cpu_input(name, array)
            else:
                self.binding.bind_ortvalue_input(name, self.on_device(array.shape, array))
        self.logits = np.zeros([case.batch, *session.get_outputs()[0].shape[1:]], self.dtype)
        self.result = self.on_device(self.logits.shape, self.logits)
        self.binding.bind_ortvalue_output("logits", self.result)
        self.cache_bytes = 0
        for present in session.get_outputs()[1:]:
            cache = self.on_device(cache_shape, noise(self.dtype))
            self.binding.bind_ortvalue_input(present.name.replace("present", "past"), cache)
            self.binding.bind_ortvalue_output(present.name, cache)
            self.cache_bytes += cache.tensor_size_in_bytes()

    def on_device(self, shape: tuple[int, ...], repeated: np.ndarray) -> ort.OrtValue:
        dtype = onnx.helper.np_dtype_to_tensor_dtype(repeated.dtype)
        value = ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype, *self.device)
        size = value.tensor_size_in_bytes()
        for at in range(0, size, repeated.nbytes):
            copy(value.data_ptr() + at, repeated.ctypes.data, min(repeated.nbytes, size - at), TO_DEVICE)
        assert cudart().cudaDeviceSynchronize() == 0
        self.values.append(value)
        return value

    def __call__(self) -> None:
        self.session.run_with_iobinding(self.binding, self.options)

    def read(self) -> np.ndarray:
        copy(self.logits.ctypes.data, self.result.data_ptr(), self.logits.nbytes, TO_HOST)
        return self.logits


def median_ms(step: Callable[[], None]) -> float:
    warm = [score.seconds(step) for _ in range(4)]
    return 1e3 * statistics.median(score.seconds(step) for _ in range(int(np.clip(0.03 / warm[-1], 3, 100))))


def write_model(name: str, folder: Path) -> tuple[Path, int]:
    """Its path, and the bytes of its weights."""
    path, model = folder / f"{name}.onnx", DecoderGraph(MODELS[name], folder / name, 0).model()
    onnx.save(model, path)
    sizes = (
        np.prod(each.dims) * onnx.helper.tensor_dtype_to_np_dtype(each.data_type).itemsize
        for each in model.graph.initializer
    )
    return path, int(sum(sizes))


def open_runner(runner: str, path: Path) -> ort.InferenceSession:
    if runner == "mlx":
        return score.open_session(path, score.MLX, {}, {"session.disable_cpu_ep_fallback": "1"})
    return score.open_session(path, score.CUDA, {"enable_cuda_graph": str(int(runner == "cuda-graph"))}, {})


def measure(runner: str, path: Path, weight_bytes: int, cases: list[Case], timer: Callable) -> dict:
    free, results = free_bytes(), {}
    session = open_runner(runner, path)
    for case in cases:
        try:
            step = Step(session, case, runner == "cuda-graph")
            ms = timer(step)
        except Exception as error:
            print(f"{case.name} {runner} failed: {str(error)[:300]}")
            continue
        if runner == "mlx":
            mlx_ep.clear_cache()
        memory = (free - free_bytes()) / (weight_bytes + step.cache_bytes)
        results[case.name] = {"ms": ms, "memory": memory, "logits": step.read()}
        del step
    return results


def report(name: str, row: dict[str, dict | None]) -> dict:
    cells = [f"{result['ms']:11.3f}" if result else f"{'failed':>11}" for result in row.values()]
    row = {runner: result for runner, result in row.items() if result}
    logits = {runner: result.pop("logits") for runner, result in row.items()}
    peers = [runner for runner in row if runner != "mlx"]
    if "mlx" in row and peers:
        ours = row["mlx"]
        ours["speed_up"] = min(row[runner]["ms"] for runner in peers) / ours["ms"]
        ours["error"] = score.distance([logits["mlx"]], [logits[peers[0]]])
        cells.append(f"{ours['speed_up']:9.2f}x {ours['memory']:7.2f} {ours['error']:8.1e}")
        cells += ["SLOWER"] * (ours["speed_up"] < 1) + ["WRONG"] * (not ours["error"] < score.MOST_ERROR)
    print(f"{name:28}", *cells, flush=True)
    return row


def register() -> None:
    os.environ |= {"ONNXRUNTIME_EP_MLX_DEVICE": "gpu", "ONNXRUNTIME_EP_MLX_DEVICE_TENSORS": "1"}
    score.register()


def main(timer: Callable[[Step], float] = median_ms) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--runners", default="cuda,cuda-graph,mlx")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    runners, table = options.runners.split(","), {}
    chosen = [case for case in CASES if any(fnmatch.fnmatch(case.name, p) for p in options.patterns)]
    if "mlx" in runners:
        register()
    print(f"{'ms':28}", *(f"{runner:>11}" for runner in runners), "  speed-up  memory    error")
    for model in dict.fromkeys(case.model for case in chosen):
        cases = [case for case in chosen if case.model == model]
        with tempfile.TemporaryDirectory() as folder:
            written = write_model(model, Path(folder))
            results = {runner: measure(runner, *written, cases, timer) for runner in runners}
        for case in cases:
            table[case.name] = report(case.name, {r: found.get(case.name) for r, found in results.items()})
    if options.json:
        options.json.write_text(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()

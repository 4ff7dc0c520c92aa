"""device=cpu against ONNX Runtime's CPU provider: `python cpu.py FOLDER [--threads N] [ROW ...]`.

FOLDER holds the model files named below, at any depth; ResNet-50 is generated. The two sessions take turns,
and a figure is the best of its runs. One thread is timed by the process's CPU time, more by the clock.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort
import real
import workloads
from score import MLX, register

Run = Callable[[], np.ndarray]
PAST_TOKENS, CACHE_TOKENS = 256, 2048


def plain(draw: Callable[[np.random.Generator], workloads.Feeds]) -> Callable[[ort.InferenceSession], Run]:
    def prepare(session: ort.InferenceSession) -> Run:
        feeds = draw(np.random.default_rng(0))
        return lambda: session.run(None, feeds)[0]

    return prepare


def decode(session: ort.InferenceSession) -> Run:
    """One token, with each cache bound as both past and present, as onnxruntime-genai does."""
    random, binding, held = np.random.default_rng(0), session.io_binding(), []
    binding.bind_cpu_input("input_ids", np.array([[1000]]))
    binding.bind_cpu_input("attention_mask", np.ones((1, PAST_TOKENS + 1), np.int64))
    binding.bind_output("logits")
    for past in session.get_inputs():
        if past.name.startswith("past_key_values"):
            cache = random.standard_normal((1, past.shape[1], CACHE_TOKENS, 64), np.float32) / 4
            held.append(ort.OrtValue.ortvalue_from_numpy(cache))
            binding.bind_ortvalue_input(past.name, held[-1])
            binding.bind_ortvalue_output(past.name.replace("past_key_values", "present"), held[-1])

    def run(_caches: list[ort.OrtValue] = held) -> np.ndarray:
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return run


def normal(name: str, *shape: int) -> Callable[[ort.InferenceSession], Run]:
    return plain(lambda random: {name: random.standard_normal(shape, np.float32)})


ROWS = {
    "minilm": ("minilm.onnx", plain(lambda random: workloads.sentences(random, 1, 128))),
    "resnet50": ("resnet50-f32", normal("pixel_values", 1, 3, 224, 224)),
    "rapidocr-det": ("PP-OCRv6_det_small.onnx", normal("x", 1, 3, 640, 640)),
    "rapidocr-rec": ("PP-OCRv6_rec_small.onnx", normal("x", 2, 3, 48, 320)),
    "piper": ("en_US-ljspeech-medium.onnx", plain(real.phonemes)),
    "smollm2-int4-decode": ("int4-cpu/model.onnx", decode),
}


def open_pair(path: Path, threads: int) -> list[ort.InferenceSession]:
    theirs, ours = ort.SessionOptions(), ort.SessionOptions()
    for options in (theirs, ours):
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # while the other runs
    devices = [device for device in ort.get_ep_devices() if device.ep_name == MLX]
    ours.add_provider_for_devices(devices[:1], {"device": "cpu"})
    return [
        ort.InferenceSession(path, theirs, providers=["CPUExecutionProvider"]),
        ort.InferenceSession(path, ours),
    ]


def compare(runs: list[Run], clock: Callable[[], float], repeats: int) -> tuple[float, float, float]:
    """Their seconds, ours, and the largest difference as a share of the largest value."""
    expected, actual = (run().copy() for run in runs)
    best = [np.inf, np.inf]
    for _ in range(repeats):
        for which, run in enumerate(runs):
            start = clock()
            run()
            best[which] = min(best[which], clock() - start)
    return best[0], best[1], np.abs(actual - expected).max() / np.abs(expected).max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_intermixed_args()
    ort.set_default_logger_severity(3)
    register()
    clock = time.process_time if args.threads == 1 else time.perf_counter
    ratios = []
    print("| model | CPU provider, ms | device=cpu, ms | ratio | difference |\n|---|---|---|---|---|")
    for row in args.rows or ROWS:
        name, prepare = ROWS[row]
        with tempfile.TemporaryDirectory() as scratch:
            is_file = name.endswith(".onnx")
            path = next(args.folder.rglob(name)) if is_file else workloads.model_path(name, Path(scratch), 0)
            runs = [prepare(session) for session in open_pair(path, args.threads)]
        theirs, ours, difference = compare(runs, clock, args.repeats)
        ratios.append(ours / theirs)
        print(f"| {row} | {theirs * 1e3:.1f} | {ours * 1e3:.1f} | {ratios[-1]:.2f} | {difference:.0e} |")
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} | |")


if __name__ == "__main__":
    main()

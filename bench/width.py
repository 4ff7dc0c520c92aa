"""Time further architectures beside the CUDA provider's defaults: `python width.py [ROW-PATTERN ...]`.

A time is the median of session.run on numpy arrays of one shape. The graphs are real exports in float32
with drawn weights; export.py made those that are named after their exporter. `error` is our relative
distance from the CUDA provider, whose float32 is TF32.
"""

import argparse
import fnmatch
import os
from collections.abc import Callable
from functools import partial

import numpy as np
import skeleton
from operators import RUNNERS, Prepared, microseconds
from score import distance, open_session, register
from workloads import SKELETONS, Feeds, sentences

Draw = Callable[[np.random.Generator], Feeds]


def dense(name: str, *shape: int) -> Draw:
    return lambda random: {name: random.standard_normal(shape, np.float32)}


def text(batch: int) -> Draw:
    return lambda random: sentences(random, batch, 128)


def whisper_step(tokens: int, past: int) -> Draw:
    """A step with a past does not read the encoder's states, and gets none."""

    def draw(random: np.random.Generator) -> Feeds:
        lengths = {"decoder": past, "encoder": 1500 if past else 0}
        return {
            "input_ids": random.integers(0, 50000, (1, tokens)),
            "encoder_hidden_states": random.standard_normal((1, 0 if past else 1500, 384), np.float32),
            "use_cache_branch": np.array([past > 0]),
        } | {
            f"past_key_values.{layer}.{side}.{kind}": random.standard_normal((1, 6, length, 64), np.float32)
            for layer in range(4)
            for side, length in lengths.items()
            for kind in ("key", "value")
        }

    return draw


ROWS: dict[str, tuple[str, Draw]] = {
    "detr": ("detr", dense("pixel_values", 1, 3, 800, 1066)),
    "whisper-prompt": ("whisper-decoder", whisper_step(4, 0)),
    "whisper-step": ("whisper-decoder", whisper_step(1, 32)),
    "convnext": ("convnext-legacy", dense("x", 1, 3, 224, 224)),
    "efficientnet": ("efficientnet-dynamo", dense("x", 1, 3, 224, 224)),
    "mobilenet": ("mobilenet-legacy", dense("x", 1, 3, 224, 224)),
    "swin": ("swin-dynamo", dense("x", 1, 3, 224, 224)),
    "deberta": ("deberta-legacy", text(1)),
    "t5-encoder": ("t5-encoder-dynamo", text(1)),
    "wav2vec2": ("wav2vec2-legacy", dense("input_values", 1, 80000)),
    "segformer": ("segformer-dynamo", dense("pixel_values", 1, 3, 512, 512)),
}


def prepare(runners: list[str], row: str) -> Prepared:
    name, draw = ROWS[row]
    model = skeleton.restore(SKELETONS / f"{name}.onnx.xz", 0).SerializeToString()
    drawn, runs = draw(np.random.default_rng(0)), {}
    for runner in runners:
        session = open_session(model, *RUNNERS[runner], {})
        runs[runner] = partial(
            session.run, None, {each.name: drawn[each.name] for each in session.get_inputs()}
        )
    results = [[each for each in run() if each.size] for run in runs.values()]
    return dict(runs), distance(results[-1], results[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    patterns = parser.parse_args().patterns
    os.environ["ONNXRUNTIME_EP_MLX_DEVICE"] = "gpu"
    register()
    print(f"{'ms':16}{'cuda':>9}{'mlx':>9} speed-up    error")
    for row in ROWS:
        if any(fnmatch.fnmatch(row, pattern) for pattern in patterns):
            runs, error = prepare(["cuda", "mlx"], row)
            theirs, ours = (microseconds(run, budget=0.3) / 1e3 for run in runs.values())
            print(f"{row:16}{theirs:9.3f}{ours:9.3f}{theirs / ours:8.2f}x{error:9.1e}", flush=True)


if __name__ == "__main__":
    main()

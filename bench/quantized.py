"""Quantized models beside their float32 versions: `python quantized.py [ROW-PATTERN...]`.

Scoreboard models are quantized with ONNX Runtime's own tools, in each form that those write. A figure is the
median of `session.run` in milliseconds.
"""

import fnmatch
import logging
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime import quantization
from score import MLX, open_session, register, seconds
from workloads import Feeds, model_path, sentences

import onnx


def images(random: np.random.Generator, batch: int) -> Feeds:
    return {"pixel_values": random.standard_normal((batch, 3, 224, 224), np.float32)}


def text(random: np.random.Generator, batch: int) -> Feeds:
    return sentences(random, batch, 128)


MODELS = {"minilm": text, "bert": text, "resnet50": images}
FORMS = ("float", "dynamic", "dynamic-u8", "qdq", "qlinear")
PER_CHANNEL_OPSET = 13


class Calibration:
    def __init__(self, feed: Feeds) -> None:
        self.feeds = [feed]

    def get_next(self) -> Feeds | None:
        return self.feeds.pop() if self.feeds else None


def quantized_path(model: str, form: str, folder: Path) -> Path:
    """Writes the model once."""
    source, path = model_path(f"{model}-f32", folder, 0), folder / f"{model}-{form}.onnx"
    if form == "float":
        return source
    if path.exists():
        return path
    original = onnx.load(source)
    if original.opset_import[0].version < PER_CHANNEL_OPSET:
        original = onnx.version_converter.convert_version(original, PER_CHANNEL_OPSET)
    if form.startswith("dynamic"):
        weights = quantization.QuantType.QUInt8 if form.endswith("u8") else quantization.QuantType.QInt8
        quantization.quantize_dynamic(original, path, per_channel=True, weight_type=weights)
        return path
    calibration = Calibration(MODELS[model](np.random.default_rng(1), 1))
    layout = quantization.QuantFormat.QDQ if form == "qdq" else quantization.QuantFormat.QOperator
    unsigned = quantization.QuantType.QUInt8 if form == "qlinear" else quantization.QuantType.QInt8
    quantization.quantize_static(
        original, path, calibration, layout, per_channel=True, activation_type=unsigned
    )
    return path


def main(*patterns: str) -> None:
    ort.set_default_logger_severity(3)
    logging.disable(logging.WARNING)
    folder = Path(tempfile.gettempdir(), "scoreboard-0")
    folder.mkdir(exist_ok=True)
    register()
    print(f"{'':14}" + "".join(f"{form:>11}" for form in FORMS))
    for model, draw in MODELS.items():
        for batch in (1, 32):
            row = f"{model}-b{batch}"
            if not any(fnmatch.fnmatch(row, pattern) for pattern in patterns or ["*"]):
                continue
            feed, times = draw(np.random.default_rng(0), batch), []
            for form in FORMS:
                session = open_session(quantized_path(model, form, folder), MLX, {"device": "gpu"}, {})
                times.append(statistics.median(seconds(session.run, None, feed) for _ in range(100)))
            print(f"{row:14}" + "".join(f"{time * 1e3:11.3f}" for time in times), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

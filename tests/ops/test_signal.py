"""Fourier transforms, windows and mel filters."""

import numpy as np
import pytest
from harness import F16, F32, F64, I32, I64, check, model, node, normal, seeded
from spatial import assert_one_plan, assert_refused

from onnx import TensorProto


def as_complex(x):
    return x.astype(F64) @ np.array([1, 1j])[: x.shape[-1]]


def as_parts(z, dtype):
    return np.stack([z.real, z.imag], -1).astype(dtype)


# By one matrix, by factors, by a large factor, and by chirps.
@pytest.mark.parametrize(
    ("length", "dtype"),
    [(1, F32), (20, F16), (128, F32), (400, F64), (37 * 41, F32), (131, F64), (2 * 8191, F32)],
)
def test_lengths(length, dtype):
    x = normal(seeded("lengths"), 2, length, 2, dtype=dtype, scale=length**-0.5)
    wanted = [as_parts(transform(as_complex(x)), dtype) for transform in (np.fft.fft, np.fft.ifft)]
    nodes = [node("DFT", "x", "forward"), node("DFT", "x", "back", inverse=1)]
    check(
        nodes, [{"x": x}], "forward back", expected=lambda _: wanted, tolerance=1e-5 if dtype == F32 else None
    )


@pytest.mark.parametrize(("inverse", "onesided"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_lengths_at_run_time(inverse, onesided):
    random = seeded("run time")
    parts = 2 if inverse else 1
    feeds = [{"x": normal(random, 12, 3, 2, parts), "length": np.array(n, I64)} for n in (7, 16, 30)]

    def expected(feed):
        z, n = as_complex(feed["x"]), int(feed["length"])
        if inverse and onesided:
            return [np.fft.irfft(z, n, 0)[..., None].astype(F32)]
        z = (np.fft.ifft if inverse else np.fft.fft)(z, n, 0)
        return [as_parts(z[: n // 2 + 1] if onesided else z, F32)]

    dft = node("DFT", "x length axis", "y", inverse=inverse, onesided=onesided)
    check([dft], feeds, constants={"axis": np.array(-4, I64)}, expected=expected)


def test_similar_lengths_share_a_plan():
    feeds = [{"x": np.zeros((1, length, 1), F32)} for length in (300, 301, 480)]
    assert_one_plan(model([node("DFT", "x", "y")], feeds), feeds)


@pytest.mark.parametrize(
    ("inputs", "parts"), [("x step window", 1), ("x step _ length", 2), ("x step window length", 1)]
)
def test_stft(inputs, parts):
    random = seeded(inputs)
    feeds = [{"x": normal(random, batch, size, parts)} for batch, size in ((2, 70), (1, 20), (3, 133))]
    constants = {"step": np.array(5, I64), "length": np.array(20, I64), "window": normal(random, 20)}
    check([node("STFT", inputs, "y", onesided=2 - parts)], feeds, constants=constants)


@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(periodic):
    kinds = {"Hann": TensorProto.FLOAT, "Hamming": TensorProto.DOUBLE, "Blackman": TensorProto.FLOAT}
    nodes = [node(f"{k}Window", "size", k, periodic=periodic, output_datatype=t) for k, t in kinds.items()]
    check(nodes, [{"size": np.array(size, I32)} for size in (10, 2, 401)], " ".join(kinds), tolerance=1e-6)


def mel(bands, length, rate, low, high):
    counts = {"bands": bands, "length": length, "rate": rate}
    return {name: np.array(n, I64) for name, n in counts.items()} | {
        "low": np.array(low, F32),
        "high": np.array(high, F32),
    }


def test_mel_weight_matrix():
    feeds = [mel(80, 400, 16000, 0, 8000), mel(13, 64, 22050, 300, 7000)]
    check([node("MelWeightMatrix", " ".join(feeds[0]), "y")], feeds)


def test_bad_input():
    x, zero = np.zeros((1, 8, 1), F32), np.array(0, I64)
    assert_refused("DFT", {"x": np.zeros((1, 8, 3), F32)}, "signal has shape")
    assert_refused("DFT", {"x": x, "length": zero}, "length is 0")
    assert_refused("STFT", {"x": x, "step": zero}, "frame_step is 0")
    assert_refused("STFT", {"x": x, "step": np.array(1, I64), "window": np.zeros(9, F32)}, "longer than")
    assert_refused("HannWindow", {"size": np.array(-1, I64)}, "-1")
    assert_refused("MelWeightMatrix", mel(8, 16, 8000, 0, 9000), "half of the sample rate")
    assert_refused("MelWeightMatrix", mel(8, 16, 0, 0, 100), "sample_rate is 0")

"""The cases of operators.py. Each is one node, at a size where launching counts and one where work does."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import numpy as np

F16, F32 = np.float16, np.float32


@dataclass(frozen=True)
class Drawn:
    """A tensor that is drawn when it is needed: normal floats, or with `below` uniform numbers."""

    shape: tuple[int, ...]
    dtype: type = F32
    below: float = 0
    scale: float = 1
    constant: bool = False
    boxes: bool = False  # each row ascends, so that it is two corners

    def draw(self, seed: int) -> np.ndarray:
        pool = numbers(uniform=self.below > 0)
        values = np.resize(pool[seed:], self.shape) * F32(self.below or self.scale)
        if self.boxes:
            values.sort()
        return values > 1 if self.dtype is bool else values.astype(self.dtype, copy=False)


@cache
def numbers(uniform: bool) -> np.ndarray:
    random = np.random.default_rng(0)
    return (random.random(2**23) * 0.99999).astype(F32) if uniform else random.standard_normal(2**23, F32)


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    operands: tuple[Drawn | np.ndarray | None, ...]  # an array is a constant
    attributes: dict[str, object] = field(default_factory=dict)
    outputs: int = 1


def x(*shape: int, dtype: type = F32) -> Drawn:
    return Drawn(shape, dtype)


def weight(*shape: int, dtype: type = F32) -> Drawn:
    return Drawn(shape, dtype, scale=0.03, constant=True)


def indices(below: int, *shape: int) -> Drawn:
    return Drawn(shape, np.int64, below)


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def case(name: str, *operands: Drawn | np.ndarray | None, outputs: int = 1, **attributes: object) -> Case:
    """The name begins with the operator."""
    return Case(name, name.partition("-")[0], operands, attributes, outputs)


def arithmetic(rows: int, columns: int) -> Iterator[Case]:
    matrix, half = x(rows, columns), x(rows, columns, dtype=F16)
    yield case("Add", matrix, matrix)
    yield case("Mul-broadcast", half, x(rows, 1, dtype=F16))
    yield case("Tanh", half)
    yield case("Pow", matrix, np.array(3, F32))
    yield case("Where", x(rows, columns, dtype=bool), matrix, matrix)
    yield case("Cast", matrix, to=10)
    yield case("QuantizeLinear", matrix, np.array(0.05, F32), np.array(3, np.int8))
    yield case("ReduceSum-rows", matrix, ints(1))
    yield case("ReduceMax-columns", matrix, ints(0))
    yield case("ReduceL2-all", half)
    yield case("ArgMax", matrix, axis=1)
    yield case("Softmax", half)
    yield case("Softmax-columns", matrix, axis=0)
    yield case("Softmax-short", x(rows * columns // 4, 4))
    yield case("ReduceMean-middle", x(rows // 8, 24, columns // 4), ints(1))
    yield case("LogSoftmax", matrix)
    yield case("LayerNormalization", half, weight(columns, dtype=F16), weight(columns, dtype=F16))
    yield case("CumSum-rows", matrix, np.array(1))
    yield case("CumSum-columns", matrix, np.array(0))
    yield case("CumSum-line", x(rows * columns // 64), np.array(0))
    yield case("DFT", x(rows // 4, columns, 1), axis=1, onesided=1)
    yield case("STFT", x(1, rows * columns // 16, 1), np.array(160), weight(400), np.array(400))


def movement(rows: int, columns: int) -> Iterator[Case]:
    matrix = x(rows, columns)
    yield case("Transpose", matrix)
    yield case("Transpose-half", x(rows, columns, dtype=F16))
    yield case("Transpose-heads", x(4, rows // 4, columns // 64, 64), perm=(0, 2, 1, 3))
    yield case("Transpose-pixels", x(1, rows // 4, columns, 3), perm=(0, 3, 1, 2))
    yield case("Concat-narrow", *[x(rows * columns // 8, 1)] * 5, axis=1)
    yield case("Concat", matrix, matrix, axis=1)
    yield case("Concat-wide", *[x(rows, columns // 64)] * 64, axis=1)
    yield case("Split-wide", matrix, axis=1, num_outputs=16, outputs=16)
    yield case("Slice", matrix, ints(1, 1), ints(rows, columns), ints(0, 1), ints(1, 2))
    yield case("Tile", x(rows // 4, columns // 4), ints(4, 4))
    yield case("Expand", x(rows, 1), ints(rows, columns))
    yield case("Trilu", matrix)
    yield case("OneHot", indices(columns, rows), np.array(columns), np.array([0, 1], F32))
    yield case("Gather-rows", matrix, indices(rows, rows))
    yield case("Gather-columns", matrix, indices(columns, columns), axis=1)
    yield case("GatherElements", matrix, indices(columns, rows, columns // 2), axis=1)
    yield case("GatherND", matrix, indices(min(rows, columns), rows * 32, 2))
    yield case("ScatterND", matrix, np.arange(0, rows, 2)[:, None], x(rows // 2, columns))
    yield case("ScatterND-add", matrix, indices(rows, rows, 1), matrix, reduction="add")
    updates = (indices(columns, rows, columns // 8), x(rows, columns // 8))
    yield case("ScatterElements-add", matrix, *updates, axis=1, reduction="add")


def searching(rows: int, columns: int) -> Iterator[Case]:
    yield case("TopK-rows", x(rows, columns), ints(8), outputs=2)
    yield case("TopK-line", x(1, rows * columns // 32), ints(min(300, rows)), outputs=2)
    yield case("TopK-sort", x(rows // 8, columns), ints(columns), outputs=2)
    yield case("TopK-sort-line", x(rows * columns // 64), ints(rows * columns // 64), outputs=2)
    yield case("NonZero", x(rows, columns, dtype=bool))
    yield case("Compress", x(rows, columns), x(rows, dtype=bool), axis=0)
    boxes, scores = Drawn((1, 2 * rows, 4), below=1, boxes=True), Drawn((1, columns // 32, 2 * rows), below=1)
    yield case("NonMaxSuppression", boxes, scores, ints(100), np.array([0.5], F32), np.array([0.7], F32))


def images(batch: int, channels: int, side: int) -> Iterator[Case]:
    image, vector = x(batch, channels, side, side), weight(channels)
    quarter, doubled = x(batch, channels, side // 2, side // 2), np.array([1, 1, 2, 2], F32)
    yield case("Transpose-channels", image, perm=(0, 2, 3, 1))
    yield case("DepthToSpace", image, blocksize=2)
    yield case("Pad", image, ints(0, 0, 1, 1, 0, 0, 1, 1))
    yield case("Pad-reflect", image, ints(0, 0, 3, 3, 0, 0, 3, 3), mode="reflect")
    yield case("MaxPool", image, kernel_shape=(3, 3), strides=(2, 2), pads=(1,) * 4)
    yield case("MaxPool-wide", image, kernel_shape=(9, 9), pads=(4,) * 4)
    yield case("MaxPool-indices", image, kernel_shape=(2, 2), strides=(2, 2), outputs=2)
    yield case("AveragePool", image, kernel_shape=(3, 3), pads=(1,) * 4)
    yield case("GlobalAveragePool", image)
    yield case("BatchNormalization", image, vector, vector, vector, np.ones(channels, F32))
    yield case("InstanceNormalization", image, vector, vector)
    yield case("LRN", image, size=5)
    for mode in ("nearest", "linear", "cubic"):
        yield case(f"Resize-{mode}", quarter, None, doubled, mode=mode)
    yield case("Resize-antialias", image, None, np.array([1, 1, 0.4, 0.4], F32), mode="linear", antialias=1)
    yield case(
        "GridSample-pixels", x(batch, 3, 4 * side, 4 * side), Drawn((batch, 4 * side, 4 * side, 2), scale=0.5)
    )
    yield case("GridSample", image, Drawn((batch, side, side, 2), scale=0.5))
    regions = (Drawn((batch * 64, 4), below=side, boxes=True), indices(batch, batch * 64))
    yield case("RoiAlign", image, *regions, output_height=7, output_width=7, sampling_ratio=2)
    yield case("RoiAlign-adaptive", image, *regions, output_height=7, output_width=7)


def convolutions(batch: int, channels: int, side: int) -> Iterator[Case]:
    image, same = x(batch, channels, side, side, dtype=F16), (1,) * 4
    yield case("Conv", image, weight(channels, channels, 3, 3, dtype=F16), pads=same)
    yield case("Conv-float", x(batch, channels, side, side), weight(channels, channels, 3, 3), pads=same)
    yield case("Conv-pointwise", image, weight(channels, channels, 1, 1, dtype=F16))
    yield case("Conv-depthwise", image, weight(channels, 1, 3, 3, dtype=F16), pads=same, group=channels)
    yield case(
        "Conv-depthwise-wide", image, weight(channels, 1, 7, 7, dtype=F16), pads=(3,) * 4, group=channels
    )
    pixels = x(batch, 3, 4 * side, 4 * side, dtype=F16)
    yield case("Conv-stem", pixels, weight(64, 3, 7, 7, dtype=F16), pads=(3,) * 4, strides=(2, 2))
    yield case("Conv-grouped", image, weight(channels, 4, 3, 3, dtype=F16), pads=same, group=channels // 4)
    yield case(
        "Conv-line", x(batch, channels, side * side, dtype=F16), weight(channels, channels, 7, dtype=F16)
    )
    volume = x(1, channels // 2, 4 * batch, side // 2, side // 2, dtype=F16)
    yield case("Conv-volume", volume, weight(channels // 2, channels // 2, 3, 3, 3, dtype=F16), pads=(1,) * 6)
    quarter = x(batch, channels, side // 2, side // 2, dtype=F16)
    samples = x(1, channels, batch * side * 4, dtype=F16)
    yield case(
        "ConvTranspose-line",
        samples,
        weight(channels, channels // 2, 16, dtype=F16),
        strides=(8,),
        pads=(4, 4),
    )
    yield case(
        "ConvTranspose", quarter, weight(channels, channels, 4, 4, dtype=F16), strides=(2, 2), pads=same
    )


def products(batch: int, size: int) -> Iterator[Case]:
    square, heads = x(2 * size, 2 * size, dtype=F16), x(batch, 8, size // 4, 64, dtype=F16)
    yield case("MatMul", square, square)
    yield case("MatMul-float", x(size, size), x(size, size))
    yield case("MatMul-vector", x(1, 4 * size, dtype=F16), weight(4 * size, 2 * size, dtype=F16))
    yield case("MatMul-batched", heads, x(batch, 8, 64, size // 4, dtype=F16))
    yield case("Gemm", square, weight(2 * size, 2 * size, dtype=F16), weight(2 * size, dtype=F16), transB=1)
    yield case("Einsum-scores", heads, heads, equation="bhid,bhjd->bhij")
    yield case(
        "Einsum-masks", x(2, 100, size // 4), x(2, size // 4, 4 * batch, 128), equation="bqc,bchw->bqhw"
    )
    both = [weight(2, 2 * size, size // 2, dtype=F16)] * 2
    sentences = x(2 * batch, batch // 2, size // 2, dtype=F16)
    yield case("LSTM-bidirectional", sentences, *both, hidden_size=size // 2, direction="bidirectional")
    yield case(
        "RNN",
        x(2 * batch, batch // 4, size // 4),
        *[weight(1, size // 4, size // 4)] * 2,
        hidden_size=size // 4,
    )
    for op, gates in (("LSTM", 4), ("GRU", 3)):
        for name, hidden, sequences in ((op, size // 4, batch // 4), (f"{op}-wide", size, 2 * batch)):
            weights = [weight(1, gates * hidden, hidden)] * 2
            extra = {"linear_before_reset": 1} if op == "GRU" else {}
            yield case(
                name, x(2 * batch, sequences, hidden), *weights, hidden_size=hidden, outputs=1, **extra
            )


def all_cases() -> dict[str, Case]:
    cases = {}
    for size, matrix, image, product in (
        ("small", (32, 256), (1, 32, 16), (4, 64)),
        ("large", (4096, 2048), (8, 128, 88), (32, 1024)),
    ):
        families = (arithmetic(*matrix), movement(*matrix), searching(*matrix))
        for family in (*families, images(*image), convolutions(*image), products(*product)):
            cases |= {f"{each.name}-{size}": each for each in family}
    return dict(sorted(cases.items()))

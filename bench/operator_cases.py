"""The cases of operators.py, each at a size where launching counts and at one where work does."""

from collections.abc import Iterator

import numpy as np
from operator_notation import F16, F32, Case, Drawn, case, contrib, indices, ints, program, weight, x


def arithmetic(rows: int, columns: int) -> Iterator[Case]:
    matrix, half = x(rows, columns), x(rows, columns, dtype=F16)
    yield case("Add", matrix, matrix)
    yield case("Mul-broadcast", half, x(rows, 1, dtype=F16))
    yield case("Tanh", half)
    yield case("Pow", matrix, np.array(3, F32))
    yield case("Where", x(rows, columns, dtype=bool), matrix, matrix)
    yield case("Cast", matrix, to=10)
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
    yield case("Sum", *[matrix] * 4)
    yield case("Mod", indices(1000, rows, columns // 2), ints(7))
    yield case("BitwiseAnd", *[Drawn((rows, columns), np.int32, 1000)] * 2)
    yield case("Greater", matrix, matrix)
    yield case("Clip", half, np.array(0, F16), np.array(1, F16))
    yield case("Gelu", matrix, opset=20)
    yield case("PRelu", matrix, weight(columns))
    yield case("ReduceLogSumExp", matrix, ints(1))
    yield case("Hardmax", matrix)
    yield case("LpNormalization", matrix)
    yield case("RMSNormalization", half, weight(columns, dtype=F16), opset=23)
    yield case("Det", x(rows // 2, 4, 4))
    yield contrib("Inverse", x(rows // 32, 16, 16))


def signals(rows: int, columns: int) -> Iterator[Case]:
    yield case("DFT", x(rows // 4, columns, 1), axis=1, onesided=1)
    yield case("DFT-inverse", x(rows // 4, columns // 4, 2), axis=1, inverse=1)
    yield case("DFT-line", x(1, rows * columns // 32, 2), axis=1)
    yield case("STFT", x(1, rows * columns // 16, 1), np.array(160), weight(400), np.array(400))


def training(rows: int, columns: int) -> Iterator[Case]:
    matrix, labels = x(rows, columns), indices(columns, rows)
    yield case("SoftmaxCrossEntropyLoss", matrix, labels)
    yield case("NegativeLogLikelihoodLoss", matrix, labels)
    yield case("Dropout-random", matrix, np.array(0.25, F32), np.array(True))
    yield case("RandomNormalLike-random", matrix)
    yield case("RandomUniformLike-random", matrix)
    yield case("Multinomial-random", x(rows, columns // 8), sample_size=256)


def control(rows: int, columns: int) -> Iterator[Case]:
    matrix, trips = x(rows, columns // 8), np.array(16)
    branches = "then_branch = t () => (float[] a) { a = Tanh(x1) }, "
    branches += "else_branch = e () => (float[] b) { b = Neg(x1) }"
    yield program("If", [f"y = If <{branches}> (x0)"], x(1, dtype=bool), x(rows, columns))
    step = "(int64 i, bool go, float[] s) => (bool on, float[] t) { m = Mul(s, x2) t = Tanh(m) on = %s }"
    for name, condition in (("Loop", "Identity(go)"), ("Loop-while", "Less(i, x0)")):
        lines = [f"y = Loop <body = g {step % condition}> (x0, x1, x2)"]
        yield program(name, lines, trips, np.array(True), matrix)
    body = "g (float[] s, float[] e) => (float[] t, float[] o) { m = Add(s, e) t = Tanh(m) o = Neg(t) }"
    lines = [f"y, z = Scan <num_scan_inputs = 1, body = {body}> (x0, x1)"]
    yield program("Scan", lines, matrix, x(16, rows, columns // 8))
    lines = ["s = SplitToSequence(x0, x1)", "y = ConcatFromSequence <axis = 1> (s)"]
    yield program("SplitToSequence", lines, x(rows, columns), np.array(rows // 8))
    lines = ["s = SequenceConstruct(x0, x1)", "t = SequenceInsert(s, x0)", "y = SequenceAt(t, x2)"]
    yield program("SequenceAt", lines, matrix, matrix, np.array(1))


def quantization(rows: int, columns: int) -> Iterator[Case]:
    scale, zero, signed = np.array(0.05, F32), np.array(3, np.int8), Drawn((rows, columns), np.int8, 100)
    yield case("QuantizeLinear", x(rows, columns), scale, zero)
    yield case("QuantizeLinear-channels", x(rows, columns), np.full(columns, scale), np.full(columns, zero))
    yield case("DequantizeLinear", signed, scale, zero)
    yield case("DynamicQuantizeLinear", x(rows, columns), outputs=3)
    yield case("MatMulInteger", signed, Drawn((columns, columns), np.int8, 100, constant=True), zero)
    packed = Drawn((columns, columns // 32, 16), np.uint8, 256, constant=True)
    scales = weight(columns, columns // 32, dtype=F16)
    for name, count in (("MatMulNBits", rows), ("MatMulNBits-vector", 1)):
        left = x(count, columns, dtype=F16)
        yield contrib(name, left, packed, scales, K=columns, N=columns, bits=4, block_size=32)
    table = Drawn((rows, columns // 2), np.uint8, 256, constant=True)
    operands = (table, indices(rows, rows), weight(rows, columns // 32, dtype=F16))
    yield contrib("GatherBlockQuantized", *operands, block_size=32, bits=4)


def transformers(batch: int, length: int, heads: int) -> Iterator[Case]:
    width = 64 * heads
    tokens, vector = x(batch, length, width, dtype=F16), weight(width, dtype=F16)
    joined = (weight(width, 3 * width, dtype=F16), weight(3 * width, dtype=F16))
    yield contrib("Attention-projected", tokens, *joined, num_heads=heads)
    yield case("Attention", *[x(batch, heads, length, 64, dtype=F16)] * 3, opset=23, is_causal=1)
    yield contrib("MultiHeadAttention", tokens, tokens, tokens, num_heads=heads)
    yield contrib("MultiHeadAttention-float", *[x(batch, length, width)] * 3, num_heads=heads)
    keys = x(batch, length, width // 2, dtype=F16)
    lengths = (np.full(batch, length - 1, np.int32), np.array(length, np.int32))
    operands = (tokens, keys, keys, None, None, *lengths)
    yield contrib("GroupQueryAttention", *operands, outputs=3, num_heads=heads, kv_num_heads=heads // 2)
    angles = [weight(length, 32, dtype=F16)] * 2
    yield contrib("RotaryEmbedding", tokens, indices(length, batch, length), *angles)
    yield contrib("SkipLayerNormalization", tokens, tokens, vector, vector, vector)
    yield contrib("SkipSimplifiedLayerNormalization", tokens, tokens, vector)
    words = Drawn((batch, length), np.int32, 1000)
    tables = (weight(1000, width, dtype=F16), weight(length, width, dtype=F16), None, vector, vector)
    yield contrib(
        "EmbedLayerNormalization", words, None, *tables, np.ones((batch, length), np.int32), outputs=2
    )
    yield contrib("BiasGelu", tokens, vector)
    yield contrib("FastGelu", tokens, vector)
    yield contrib("QuickGelu", tokens)
    yield contrib("BiasSplitGelu", x(batch, length, 2560, dtype=F16), weight(2560, dtype=F16))
    scores = (x(batch, 4, length, length, dtype=F16), x(batch, 1, 1, length, dtype=F16))
    yield contrib("BiasSoftmax", *scores, axis=3, is_inner_broadcast=1)
    experts = (weight(8, width, width, dtype=F16), None, weight(8, width, width, dtype=F16))
    routes = Drawn((batch * length, 8), F16)
    yield contrib("MoE", x(batch * length, width, dtype=F16), routes, *experts, k=2, activation_type="gelu")
    gates = Drawn((batch, length, heads), F16, below=1)
    operands = (*[Drawn((batch, length, width), F16, scale=0.1)] * 3, None, None, gates)
    counts = {"q_num_heads": heads, "kv_num_heads": heads}
    yield contrib("LinearAttention", *operands, outputs=2, update_rule="delta", **counts)
    lines = (x(batch, width, length, dtype=F16), weight(width, 1, 4, dtype=F16))
    yield contrib("CausalConvWithState", *lines, outputs=2, activation="silu")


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
    yield case("Reshape", matrix, ints(-1))
    yield case("EyeLike", matrix)
    yield case("ReverseSequence", x(rows // 8, 8, columns), np.arange(8) % 4 + rows // 8 - 3)
    cache = (x(4, 2, rows, columns // 8), x(4, 2, 4, columns // 8), indices(rows - 4, 4))
    yield case("TensorScatter", *cache, opset=24)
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
    yield case("Unique", indices(columns, rows * 32))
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
    pixels = x(batch, side, side, channels, dtype=F16)
    yield contrib("GroupNorm", pixels, vector, vector, groups=channels // 4, activation=1)
    yield case("SpaceToDepth", image, blocksize=2)
    yield case("GlobalMaxPool", image)
    yield case("LpPool", image, kernel_shape=(2, 2), strides=(2, 2))
    yield case(
        "MaxPool-volume", x(batch, channels // 8, 8, side, side), kernel_shape=(2,) * 3, strides=(2,) * 3
    )
    yield case("Col2Im", x(batch, channels // 8 * 9, side**2), ints(side, side), ints(3, 3), pads=(1,) * 4)
    yield case("AffineGrid", x(batch, 2, 3), ints(batch, 1, 4 * side, 4 * side), opset=20)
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


def float_convolutions(batch: int, channels: int, side: int) -> Iterator[Case]:
    for name, inputs, outputs, extent, taps, stride in (
        ("", channels, channels, side, 3, 1),
        ("-shallow", channels // 2, channels // 2, 2 * side, 3, 1),
        ("-deep", 4 * channels, 4 * channels, side // 3, 3, 1),
        ("-strided", channels, 2 * channels, side, 3, 2),
        ("-wide", channels // 2, channels // 2, side, 5, 1),
        ("-pointwise", 2 * channels, 2 * channels, side // 2, 1, 1),
        ("-stem", 3, 64, 4 * side, 7, 2),
    ):
        operands = (x(batch, inputs, extent, extent), weight(outputs, inputs, taps, taps))
        yield case(f"Conv-float{name}", *operands, pads=(taps // 2,) * 4, strides=(stride, stride))
    yield case("Conv-float-line", x(batch, channels, side * side), weight(channels, channels, 7))
    quarter, same = x(batch, channels, side // 2, side // 2), (1,) * 4
    yield case("ConvTranspose-float", quarter, weight(channels, channels, 4, 4), strides=(2, 2), pads=same)
    operands = (quarter, weight(channels, channels, 3, 3))
    yield case("DeformConv", *operands, x(batch, 18, side // 2, side // 2), pads=same, opset=19)


def products(batch: int, size: int) -> Iterator[Case]:
    square, heads = x(2 * size, 2 * size, dtype=F16), x(batch, 8, size // 4, 64, dtype=F16)
    yield case("MatMul", square, square)
    yield case("MatMul-float", x(size, size), x(size, size))
    yield case("MatMul-vector", x(1, 4 * size, dtype=F16), weight(4 * size, 2 * size, dtype=F16))
    yield case("MatMul-batched", heads, x(batch, 8, 64, size // 4, dtype=F16))
    yield case("Gemm", square, weight(2 * size, 2 * size, dtype=F16), weight(2 * size, dtype=F16), transB=1)
    yield case("Gemm-float", x(size, size), weight(size, size), weight(size), transB=1)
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


def heavy_floats() -> Iterator[Case]:
    """Bound by arithmetic alone, so that they show the whole price of exact float32."""
    yield case("Gemm", x(4096, 768), weight(3072, 768), weight(3072), transB=1)
    yield case("MatMul", x(2048, 2048), x(2048, 2048))
    for name, channels in (("Conv", 256), ("Conv-deep", 512)):
        yield case(name, x(32, channels, 28, 28), weight(channels, channels, 3, 3), pads=(1,) * 4)


def all_cases() -> dict[str, Case]:
    cases = {f"{each.name}-float-heavy": each for each in heavy_floats()}
    for size, matrix, image, product, text in (
        ("small", (32, 256), (1, 32, 16), (4, 64), (1, 32, 2)),
        ("large", (4096, 2048), (8, 128, 88), (32, 1024), (8, 512, 16)),
    ):
        of_matrices = (arithmetic, signals, training, control, quantization, movement, searching)
        families = [family(*matrix) for family in of_matrices]
        families += [family(*image) for family in (images, convolutions, float_convolutions)]
        for family in (*families, products(*product), transformers(*text)):
            cases |= {f"{each.name}-{size}": each for each in family}
    return dict(sorted(cases.items()))

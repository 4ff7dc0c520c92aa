"""Draws graphs of many operators, on inputs whose sizes change and lie around the edges of tiles.

A move takes two values of the graph so far and adds a few nodes. One that does not fit is taken back.
"""

import numpy as np
from drawing import Drawing, UnfitError, need
from harness import F16, F32, I32, I64, ints

WIDTHS = [3, 4, 8, 12, 16, 24, 32, 33, 48, 64, 72, 96, 128, 136, 192, 256, 264, 384, 512, 1024]
LENGTHS = [
    1,
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    31,
    33,
    63,
    64,
    65,
    127,
    128,
    129,
    255,
    257,
    513,
    1025,
    4099,
]
I8, U8 = np.int8, np.uint8


def whole(b, *shape, depth=1, dtype=None):
    """Small whole numbers, so sparse that a sum over `depth` of them has about six terms.

    Large float32 weights may have sixteenths in place of zeros, as a GPU stores dense ones in another form.
    """
    values = b.random.integers(-2, 3, shape) * (b.random.random(shape) * depth < 6)
    if (dtype or b.dtype) == F32 and depth > 1 and values.size > 1 << 14 and b.pick(0, 1, 1):
        values = np.where(values, values, b.random.choice([-1 / 16, 1 / 16], shape))
    return values.astype(dtype or b.dtype)


def width(b):
    return b.pick(*[each for each in WIDTHS if each * each <= max(b.most_elements // 4, 256)])


def axis_of(b, x):
    return int(b.random.integers(b.rank(x)))


def size(b, x):
    return b.op("Gather", b.op("Shape", x), ints(b.pick(0, -1)))


def positive(b, x):
    return b.op("Greater", x, 0.0)


def tamed(b, x):
    return b.op("Clip", x, -3.0, 3.0) if np.abs(b.values[x].arrays[0]).max() > 8 else x


# ---- Elementwise nodes, views and reductions


def elementwise(b, x, y):
    op, pick = b.op, b.pick
    return pick(
        lambda: op(pick("Add", "Add", "Sub", "Mul", "Max", "Min"), x, y),
        lambda: op(pick("Add", "Mul"), x, pick(0.5, 2.0, -1.0, whole(b, b.fixed(x, -1)))),
        lambda: op("Sum", x, y, x),
        lambda: op(pick("Neg", "Abs", "Relu", "Sign"), x),
        lambda: op("Where", positive(b, y), x, pick(y, 1.0)),
        lambda: op("Cast", op(pick("Div", "Mod"), op("Cast", x, to=7), I64(pick(3, -2))), to=b.to),
    )()


def activation(b, x, _=None):
    op = b.op
    return b.pick(
        lambda: op(b.pick("Relu", "Relu", "Tanh", "Sigmoid", "Gelu", "HardSwish", "LeakyRelu"), x),
        lambda: op("Clip", x, 0.0, 6.0),
        lambda: op("Mul", x, op("Sigmoid", x)),
        lambda: b.gelu(x),
    )()


def view(b, x, y):
    op, pick, random, axis, rank = b.op, b.pick, b.random, axis_of(b, x), b.rank(x)
    axes = ints(axis)
    return pick(
        lambda: op("Transpose", x, perm=random.permutation(rank).tolist()),
        lambda: op("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2]),
        lambda: op("Flatten", x, axis=axis),
        lambda: op("Unsqueeze", x, axes),
        lambda: op("Reshape", x, op("Concat", size(b, y), ints(-1), axis=0)),
        lambda: op("Reshape", x, ints(*[0] * (rank - 1), *pick((-1, 8), (2, -1), (-1, 4)))),
        lambda: op("Expand", op("Unsqueeze", x, ints(-1)), size(b, y)),
        lambda: op("Tile", x, random.integers(1, 3, rank)),
        lambda: op("Concat", *[pick(x, y, x) for _ in range(pick(2, 3, 6))], axis=axis),
        lambda: op(
            "Slice",
            x,
            ints(pick(0, 1, -2, 8)),
            pick(size(b, y), ints(9999), ints(-1)),
            axes,
            ints(pick(1, 2)),
        ),
        lambda: op("Slice", x, ints(-1), ints(pick(-9999, 0)), axes, ints(pick(-1, -2))),
        lambda: op("Pad", x, random.integers(0, 3, 2 * rank), 1.0, mode=pick("constant", "edge", "wrap")),
        lambda: op(pick("Add", "Mul"), *op("Split", x, axis=pick(axis, -1), num_outputs=2, results=2)),
        lambda: op("Trilu", x, I64(pick(-1, 0, 1)), upper=pick(0, 1)),
    )()


def indexing(b, x, y):
    op, pick, axis = b.op, b.pick, axis_of(b, x)

    def places(count):
        return op("Mod", op("Cast", y, to=7), count)

    def along():
        return places(op("Gather", op("Shape", x), I64(axis)))

    return pick(
        lambda: op("Gather", x, pick(ints(0, -1, 0), I32(0), op("Sub", size(b, x), size(b, x))), axis=axis),
        lambda: op("Gather", whole(b, 5, width(b)), places(I64(5))),
        lambda: op("GatherElements", x, along(), axis=axis),
        lambda: op("ScatterElements", x, along(), y, axis=axis, reduction=pick("add", "max")),
        lambda: op("TopK", x, ints(pick(1, 2, 5)), axis=axis, largest=pick(0, 1), results=2)[0],
        lambda: op("Cast", op("TopK", x, ints(pick(1, 3)), results=2)[1], to=b.to),
        lambda: op("Cast", op("NonZero", positive(b, x)), to=b.to),
        lambda: op("Compress", x, positive(b, op("Reshape", x, ints(-1)))),
        lambda: op("Cast", op("Range", I64(1), op("Size", x), I64(3)), to=b.to),
    )()


def reduction(b, x, y):
    op, pick, axis = b.op, b.pick, axis_of(b, x)
    axes = pick(ints(axis), ints(-1), np.unique([axis, axis_of(b, x)]))

    def statistic():
        return op(pick("ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean"), x, axes)

    return pick(
        lambda: op(pick("ReduceSum", "ReduceMax", "ReduceMean", "ReduceL2"), x, axes, keepdims=pick(0, 1)),
        lambda: op(pick("Sub", "Mul", "Max"), pick(x, y), statistic()),
        lambda: op(pick("Add", "Sub"), statistic(), statistic()),
        lambda: op("CumSum", x, I64(axis), reverse=pick(0, 1), exclusive=pick(0, 1)),
        lambda: op("Cast", op("ArgMax", x, axis=axis, select_last_index=pick(0, 1)), to=b.to),
    )()


# ---- Layers


def spelled_norm(b, x, y):
    """Mostly a norm as exporters write it, and sometimes nearly one."""
    op, pick = b.op, b.pick
    x, axes = tamed(b, x), pick(ints(-1), ints(-1), ints(-1), ints(axis_of(b, x)), ints(-2, -1))
    centered = pick(x, op("Sub", x, op("ReduceMean", x, pick(axes, axes, axes, ints(0)))))
    squares = op("Pow", centered, 2.0) if pick(0, 1) else op("Mul", centered, centered)
    spread = op("Sqrt", op("Add", op(pick("ReduceMean", "ReduceMean", "ReduceSum"), squares, axes), 2.0**-7))
    centered = pick(centered, centered, centered, x)
    x = op("Div", centered, spread) if pick(0, 1) else op("Mul", centered, op("Reciprocal", spread))
    for kind in ("Mul", "Add")[: pick(0, 1, 2, 2)]:
        x = op(kind, x, y if pick(0, 0, 0, 1) else whole(b, b.fixed(x, -1)))
    return x


def norm(b, x, y):
    op, pick = b.op, b.pick

    def gain(axis=-1):
        return whole(b, b.fixed(x, axis))

    def skipped():
        """The CPU provider also repeats a skip of another batch size, which the operator does not allow."""
        result = b.ms("SkipLayerNormalization", x, y, gain(), gain(), epsilon=0.01)
        for whole_batch, skip in zip(b.values[x].arrays, b.values[y].arrays, strict=True):
            need(skip.ndim < 3 or len(skip) in (1, len(whole_batch)))
        return result

    def grouped():
        """The CPU provider's sums over larger groups are further off than we allow ours to be."""
        need(all(np.prod(each.shape[1:]) <= 100_000 for each in b.values[x].arrays))
        return op("GroupNormalization", x, gain(1), gain(1), num_groups=pick(1, 2, 4), epsilon=0.1)

    return pick(
        lambda: op(pick("Softmax", "LogSoftmax"), tamed(b, x), axis=pick(-1, axis_of(b, x))),
        lambda: op("LayerNormalization", x, gain(), gain(), epsilon=0.01),
        lambda: op("RMSNormalization", x, gain(), epsilon=0.01),
        skipped,
        lambda: op("InstanceNormalization", x, gain(1), gain(1), epsilon=0.1),
        grouped,
        lambda: op("BatchNormalization", x, gain(1), gain(1), gain(1), np.abs(gain(1)) + 1),
    )()


def project(b, x, outputs):
    depth = b.fixed(x, -1)
    return b.op("MatMul", x, whole(b, depth, outputs, depth=depth))


def packed(b, x, outputs):
    depth, bits, block = b.fixed(x, -1), b.pick(4, 4, 8), b.pick(16, 32, 64, 128)
    blocks = -(-depth // block)
    fields = whole(b, outputs, blocks, block, depth=depth, dtype=I32) + (1 << bits - 1)
    fields = fields if bits == 8 else fields[..., ::2] + 16 * fields[..., 1::2]
    scales = b.random.choice([0.5, 1, -1], (outputs, blocks)).astype(b.dtype)
    sizes = {"K": depth, "N": outputs, "bits": bits, "block_size": block}
    return b.ms("MatMulNBits", x, fields.astype(U8), scales, **sizes)


def linear(b, x, y):
    op, pick, x = b.op, b.pick, tamed(b, x)
    depth, product = b.fixed(x, -1), pick(project, project, packed)
    outputs = pick(depth, width(b))
    result = product(b, x, outputs)
    return pick(
        lambda: result,
        lambda: activation(b, op("Add", result, whole(b, outputs))),
        lambda: op("Add", op("Add", result, whole(b, outputs)), pick(x, y)),
        lambda: op("Mul", activation(b, result), product(b, x, outputs)),
        lambda: op("Add", x, product(b, activation(b, result), depth)),
        lambda: op("Gemm", x, whole(b, outputs, depth, depth=depth), result, transB=1, alpha=0.5, beta=2.0),
    )()


def residual_layers(b, x, y):
    """Layers with a norm between them, which comes before or after the residual branches off."""
    op, pick, x = b.op, b.pick, tamed(b, x)
    depth, inner = b.fixed(x, -1), x

    def layer(x, outputs):
        return op("Add", project(b, x, outputs), whole(b, outputs))

    for _ in range(pick(1, 2, 3)):
        total = op("Add", layer(inner, depth), x)
        normed = op("LayerNormalization", total, whole(b, depth) / 4, whole(b, depth) / 4, epsilon=0.01)
        x, outputs = pick(total, normed, normed, total, y), pick(depth, width(b))
        inner = layer(normed, outputs)
        inner = pick(inner, activation(b, inner), op("Max", inner, layer(normed, outputs)))
    return op("Add", layer(inner, depth), x)


def product(b, x, y):
    x, y = tamed(b, x), tamed(b, y)

    def turned(x):
        return b.op("Transpose", x, perm=[*range(b.rank(x) - 2), b.rank(x) - 1, b.rank(x) - 2])

    return b.pick(
        lambda: b.op("MatMul", x, y),
        lambda: b.op("MatMul", x, turned(y)),
        lambda: b.op("MatMul", turned(x), y),
        lambda: b.op("MatMul", whole(b, width(b), b.fixed(x, -2), depth=b.fixed(x, -2)), x),
        lambda: b.op("Einsum", x, y, equation=b.pick("bik,bjk->bij", "bik,bik->bk", "bik,jk->jbi")),
    )()


def attention(b, x, y):
    op, pick = b.op, b.pick
    y = y if b.rank(y) == 3 else x
    need(b.rank(x) == 3)
    heads, size = (
        pick(1, 2, 4),
        pick(*[each for each in (8, 16, 24, 32, 64, 80, 128) if each <= width(b) * 2] or [4]),
    )
    shared, kind = pick(1, heads), pick("spelled", "spelled", "Attention", "MultiHeadAttention")
    counts = [heads, *[shared if kind == "Attention" else heads] * 2]
    query, key, value = (project(b, tamed(b, z), n * size) for z, n in zip((x, y, y), counts, strict=True))
    query = op("Mul", query, 2.0**-4)
    if kind == "MultiHeadAttention":
        return b.ms(kind, query, key, value, num_heads=heads)
    if kind == "Attention":
        return op(kind, query, key, value, q_num_heads=heads, kv_num_heads=shared, is_causal=pick(0, 1))
    mask = pick(
        lambda: None,
        lambda: op("Where", b.triangle(y, y, 1), 0.0, -1024.0),
        lambda: op("Unsqueeze", op("ReduceMin", tamed(b, y), ints(2), keepdims=0), ints(1, 2)),
    )()
    return b.attention(query, key, value, mask, heads, size)


def cached_attention(b, x, _):
    """A prompt, or one step on a cache that is full or has room."""
    op, pick, x = b.op, b.pick, tamed(b, x)
    need(b.rank(x) == 3)
    shared, group, size = pick(1, 2), pick(1, 3, 4), pick(8, 16, 32, 64, 128)
    new = pick(x, op("Slice", x, ints(0), ints(1), ints(1)))
    query, key, value = (project(b, new, heads * size) for heads in (shared * group, shared, shared))
    (entries, _), (_, total), past = b.positions(x, 0), b.positions(x, 1), ["_", "_"]
    last = op("Add", op("Mul", entries, I64(0)), op("Sub", total, I64(1)))
    if new != x:
        past = [op("Reshape", project(b, x, shared * size), ints(0, 0, shared, size)) for _ in past]
        past = [op("Transpose", each, perm=[0, 2, 1, 3]) for each in past]
        if pick(0, 1):
            last, total = op("Add", last, I64(1)), op("Add", total, I64(1))
        else:
            last = op("Mod", op("Sub", last, op("Mul", entries, I64(37))), total)
    operands = op("Mul", query, 2.0**-4), key, value, *past, op("Cast", last, to=6), op("Cast", total, to=6)
    attributes = {"num_heads": shared * group, "kv_num_heads": shared, "local_window_size": pick(-1, -1, 20)}
    return b.ms("GroupQueryAttention", *operands, results=3, **attributes)[0]


def recurrence(b, x, _):
    op, pick, x = b.op, b.pick, tamed(b, x)
    # On an empty batch the CPU provider's cells abort.
    need(b.rank(x) == 3 and all(each.size for each in b.values[x].arrays))

    def cells():
        (kind, gates), hidden, depth = pick(("LSTM", 4), ("GRU", 3)), pick(8, 20, 64), b.fixed(x, -1)
        weights = (whole(b, 1, gates * hidden, n, depth=n) / 16 for n in (depth, hidden))
        return op(kind, op("Transpose", x, perm=[1, 0, 2]), *weights, hidden_size=hidden)

    def delta_rule():
        heads, size = pick(1, 2), pick(8, 32, 64, 128)
        query, key, value = (op("Tanh", project(b, x, heads * size)) for _ in range(3))
        decay, beta = (op("Sigmoid", project(b, x, heads)) for _ in range(2))
        operands = query, op("Mul", key, size**-0.5), value, "_", op("Mul", decay, -0.25), beta
        return b.ms("LinearAttention", *operands, q_num_heads=heads, kv_num_heads=heads, results=2)[0]

    def causal():
        taps = whole(b, b.fixed(x, -1), 1, 4)
        return b.ms("CausalConvWithState", op("Transpose", x, perm=[0, 2, 1]), taps, results=2)[0]

    return pick(cells, delta_rule, causal)()


def kernel_of(b, x):
    """A weight's shape and attributes, for a convolution of `x`."""
    inputs, axes = b.fixed(x, 1), b.rank(x) - 2
    group, taps = b.pick(1, 1, 1, 2, inputs), b.pick(1, 1, 3, 3, 2, 5)
    need(axes > 0 and inputs % group == 0)
    outputs, dilation = inputs if group == inputs else -(-width(b) // group) * group, b.pick(1, 1, 1, 2)
    need(outputs * inputs // group * taps**axes * b.most_elements < 2e11)
    attributes = {"group": group, "strides": [b.pick(1, 1, 2)] * axes, "dilations": [dilation] * axes}
    return (outputs, inputs // group, *[taps] * axes), attributes | {
        "pads": [taps // 2 * dilation] * 2 * axes
    }


def convolution(b, x, y):
    shape, attributes = kernel_of(b, x)
    weight, x = whole(b, *shape, depth=np.prod(shape[1:])), tamed(b, x)
    if b.pick(0, 0, 0, 0, 1):
        need(attributes["group"] == 1)
        return b.op("ConvTranspose", x, weight.swapaxes(0, 1), **attributes)
    result = b.op("Conv", x, weight, *[whole(b, shape[0])] * b.pick(0, 1), **attributes)
    return b.pick(lambda: result, lambda: activation(b, result), lambda: b.op("Add", result, b.pick(x, y)))()


def spatial(b, x, _):
    op, pick, axes = b.op, b.pick, b.rank(x) - 2
    need(axes > 0)

    def first_two():
        return op("Slice", x, ints(0), ints(2), ints(1))

    window = {"kernel_shape": [pick(2, 3)] * axes, "strides": [pick(1, 2)] * axes, "pads": [1] * 2 * axes}
    return pick(
        lambda: op(pick("MaxPool", "AveragePool"), x, **window),
        lambda: op(pick("Mul", "Add"), x, op("GlobalAveragePool", x)),
        lambda: op("Resize", x, "_", np.array([1, 1] + [2] * axes, F32), mode=pick("nearest", "linear")),
        lambda: op("GridSample", x, op("Tanh", op("Transpose", first_two(), perm=[0, 2, 3, 1]))),
        lambda: op(pick("DepthToSpace", "SpaceToDepth"), x, blocksize=2),
    )()


def quantized(b, x, y):
    op, pick, byte = b.op, b.pick, b.pick(I8, U8)

    def requantized(x):
        grid = pick(0.5, 1.0, 2.0), byte(pick(0, 3) + 120 * (byte == U8))
        return op("DequantizeLinear", op("QuantizeLinear", x, *grid), *grid)

    def weight(axis, *shape, depth):
        scales = b.random.choice([0.5, 1], shape[axis]).astype(b.dtype)
        fields = whole(b, *shape, depth=depth, dtype=I8)
        return op("DequantizeLinear", fields, pick(0.5, scales), axis=axis)

    def dense():
        depth = b.fixed(x, -1)
        return requantized(op("MatMul", requantized(x), weight(1, depth, width(b), depth=depth)))

    def convolved():
        shape, attributes = kernel_of(b, x)
        return requantized(
            op("Conv", requantized(x), weight(0, *shape, depth=np.prod(shape[1:])), **attributes)
        )

    def dynamic():
        depth = b.fixed(x, -1)
        fields, scale, zero = op("DynamicQuantizeLinear", op("Cast", x, to=1), results=3)
        sums = op("MatMulInteger", fields, whole(b, depth, width(b), depth=depth, dtype=I8), zero)
        return op("Cast", op("Mul", op("Cast", sums, to=1), op("Mul", scale, np.array(0.5, F32))), to=b.to)

    def added():
        return requantized(op(pick("Add", "Mul"), requantized(x), requantized(y)))

    return pick(dense, convolved, dynamic, added)()


def control(b, x, y):
    def inner(x):
        return b.pick(elementwise, elementwise, linear, view, norm, reduction, convolution)(b, x, y)

    if b.pick(0, 1):
        return b.loop(x, b.pick(1, 2, 3), lambda carried: b.op("Identity", inner(carried)))
    first = b.op("Gather", b.op("Reshape", y, ints(-1)), I64(0))
    condition = positive(b, first) if b.pick(0, 1) else b.op("Greater", b.op("Size", x), I64(40))
    return b.branch(condition, lambda: b.op("Identity", inner(x)), lambda: b.op("Neg", x))


COMMON = [elementwise, elementwise, view, view, indexing, reduction, control]
MOVES = {
    "views": [*COMMON, view, view, indexing, reduction, product],
    "tokens": [
        *COMMON,
        *[linear, linear, attention] * 2,
        cached_attention,
        residual_layers,
        recurrence,
        product,
        norm,
        spelled_norm,
        quantized,
        activation,
    ],
    "images": [*COMMON, *[convolution] * 5, spatial, spatial, norm, spelled_norm, quantized, activation],
}


def draw_shapes(random, family, count, most_elements):
    """Those of `x`. The first is large, as it fixes what a session plans for."""
    fits = [each for each in WIDTHS if each * each <= max(most_elements // 4, 64)]
    channels, shapes = int(random.choice(fits[:14] if family == "images" else fits)), []
    rank = random.choice([3, 4, 4, 4]) if family == "images" else random.choice([2, 3, 3])
    for _ in range(20 * count):
        lengths = [int(each) for each in random.choice(LENGTHS, 2)]
        batch = int(random.choice([1, 1, 2, 3, 4, 8, 17]))
        shape = (
            (batch, channels, *lengths)[:rank]
            if family == "images"
            else (batch, lengths[0], channels)[-rank:]
        )
        if np.prod(shape) <= most_elements // 4:
            shapes.append(shape)
    shapes = list(dict.fromkeys(shapes))
    first = max(shapes[: random.choice([1, 20])], key=np.prod)
    return [first, max(shapes[:40], key=np.prod), *shapes[: count - 2]]


def draw(random, most_elements, feeds=8, is_bushy=False):
    """A drawing, and the names of the values that its moves gave. A bushy one has branches side by side."""
    family, dtype = random.choice([*MOVES, "tokens"]), [F32, F16][random.integers(2)]
    shapes = draw_shapes(random, family, feeds, most_elements)
    if random.random() < 0.25:
        shapes = shapes[:1] * 2
    dropped = random.integers(2)
    arrays = [
        {
            "x": random.integers(-3, 4, shape).astype(dtype),
            "y": random.integers(-3, 4, shape[dropped:]).astype(dtype),
        }
        for shape in shapes
    ]
    b, names, count = (
        Drawing(random, dtype, arrays, most_elements),
        ["y", "x"],
        random.integers(5, 13) + 8 * is_bushy,
    )
    while len(names) < count:
        move = b.pick(*MOVES[family])
        for _ in range(4):
            x, y = (
                names[-min(random.geometric(each), len(names))] for each in (0.2 if is_bushy else 0.6, 0.35)
            )
            mark = len(b.nodes)
            try:
                names.append(move(b, x, y) if b.rank(x) else b.op("Unsqueeze", x, ints(0)))
                break
            except UnfitError:
                del b.nodes[mark:]
    return b, list(dict.fromkeys(names[2:]))

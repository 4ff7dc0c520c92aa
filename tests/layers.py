"""Pieces of transformers, spelled out as exporters write them."""

import numpy as np
from harness import F32, I64, MICROSOFT, ints, model, node, normal


class Builder:
    def __init__(self, random, dtype=F32):
        self.random, self.dtype, self.nodes, self.constants = random, dtype, [], {}

    def op(self, kind, *operands, **attributes):
        """An operand is a name, a number of the builder's type, or an array."""
        names = [each if isinstance(each, str) else self.constant(each) for each in operands]
        self.nodes.append(node(kind, " ".join(names), f"v{len(self.nodes)}", **attributes))
        return self.nodes[-1].output[0]

    def ms(self, kind, *operands, **attributes):
        return self.op(kind, *operands, domain=MICROSOFT, **attributes)

    def constant(self, value):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, self.dtype if isinstance(value, float) else None)
        return name

    def weight(self, *shape):
        return normal(self.random, *shape, dtype=self.dtype, scale=shape[0] ** -0.5 if len(shape) > 1 else 1)

    def linear(self, x, inputs, outputs):
        return self.op("Add", self.weight(outputs), self.op("MatMul", x, self.weight(inputs, outputs)))

    def norm(self, x, width):
        centered = self.op("Sub", x, self.op("ReduceMean", x, axes=[-1]))
        variance = self.op("ReduceMean", self.op("Pow", centered, 2.0), axes=[-1])
        scaled = self.op("Div", centered, self.op("Sqrt", self.op("Add", variance, 1e-5)))
        return self.op("Add", self.op("Mul", scaled, self.weight(width)), self.weight(width))

    def gelu(self, x):
        erf = self.op("Erf", self.op("Div", x, 2**0.5))
        return self.op("Mul", self.op("Mul", x, self.op("Add", erf, 1.0)), 0.5)

    def attention(self, query, key, value, mask, heads, size, value_size=None):
        def split(x, perm, size=size):
            return self.op("Transpose", self.op("Reshape", x, ints(0, 0, heads, size)), perm=perm)

        value_size = value_size or size

        scores = self.op(
            "Div", self.op("MatMul", split(query, [0, 2, 1, 3]), split(key, [0, 2, 3, 1])), size**0.5
        )
        weights = self.op("Softmax", self.op("Add", scores, mask) if mask else scores, axis=3)
        mixed = self.op(
            "Transpose", self.op("MatMul", weights, split(value, [0, 2, 1, 3], value_size)), perm=[0, 2, 1, 3]
        )
        return self.op("Reshape", mixed, ints(0, 0, heads * value_size))

    def positions(self, x, axis):
        """0, 1, .. along an axis of `x`, and their count."""
        count = self.op("Gather", self.op("Shape", x), np.int64(axis))
        return self.op("Range", np.int64(0), count, np.int64(1)), count

    def triangle(self, query, key, axis):
        """Which keys each query sees, if the last sees all."""
        (queries, count), (keys, total) = self.positions(query, axis), self.positions(key, axis)
        last = self.op("Unsqueeze", self.op("Add", queries, self.op("Sub", total, count)), ints(1))
        return self.op("LessOrEqual", keys, last)

    def model(self, feeds, result):
        return model(self.nodes, feeds, result, self.constants, opset=14)


VOCABULARY = 50


def tokens(random, batch, length):
    lengths = random.integers(1, length + 1, (batch, 1))
    return {
        "ids": random.integers(0, VOCABULARY, (batch, length)),
        "mask": (np.arange(length) < lengths).astype(I64),
    }


def encoder(random, feeds, dtype=F32, heads=2, size=32, layers=1):
    """A small BERT over `tokens`."""
    b, width = Builder(random, dtype), heads * size
    kept = b.op("Cast", b.op("Unsqueeze", "mask", ints(1, 2)), to=1 if dtype == F32 else 10)
    mask = b.op("Mul", b.op("Sub", 1.0, kept), -1e4)
    x = b.norm(b.op("Gather", normal(random, VOCABULARY, width, dtype=dtype), "ids"), width)
    for _ in range(layers):
        mixed = b.attention(*(b.linear(x, width, width) for _ in range(3)), mask, heads, size)
        x = b.norm(b.op("Add", b.linear(mixed, width, width), x), width)
        x = b.norm(b.op("Add", b.linear(b.gelu(b.linear(x, width, 4 * width)), 4 * width, width), x), width)
    return b.model(feeds, x)

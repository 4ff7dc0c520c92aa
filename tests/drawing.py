"""A graph that is drawn node by node, while ONNX Runtime's CPU provider computes each node for all feeds.

The oracle computes in float32. Values start as small whole numbers and stay exact, in any order of summing,
until a node rounds. From there a second copy is rounded to 11 bits after each node, and its distance from the
first says how much error the graph may show.
"""

import functools
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
from harness import F16, F32, graph, model, node, tensor
from layers import Builder

import onnx

OPSET = 23
MOST_VALUE = 3e4
# Their results are exact if their operands are, and if the results are short enough.
EXACT = """Abs Add Clip Concat Conv ConvTranspose CumSum DepthToSpace DequantizeLinear Einsum Expand Flatten
Gather GatherElements Gemm Identity MatMul MatMulNBits Max MaxPool Min Mul Neg Pad ReduceMax ReduceMin
ReduceSum Relu Reshape ScatterElements Sign Slice SpaceToDepth Split Sub Sum Tile TopK Transpose Trilu
Unsqueeze Where Cast Compress""".split()  # noqa: SIM905


class UnfitError(Exception):
    """The step is invalid for some feed, or too large, or would turn a rounding error into a jump."""


class Value(NamedTuple):
    arrays: list  # by feed
    rounded: list | None = None  # None while it is exact


def need(condition):
    if not condition:
        raise UnfitError


def _widened(array):
    return array.astype(F32) if array.dtype == F16 else array


@functools.cache
def _bounded_settings():
    """A result that is far too large then fails, before it takes the machine's memory."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": 128 << 20}))
    settings = ort.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, 1
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.add_session_config_entry("session.use_env_allocators", "1")
    return settings


class Drawing(Builder):
    def __init__(self, random, dtype, feeds, most_elements):
        super().__init__(random, dtype)
        self.feeds, self.most_elements, self.names = feeds, most_elements, 0
        self.values = {name: Value([_widened(feed[name]) for feed in feeds]) for name in feeds[0]}
        self.to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def rank(self, x):
        return self.values[x].arrays[0].ndim

    def fixed(self, x, axis):
        """The size of an axis, which must be the same for all feeds."""
        need(-self.rank(x) <= axis < self.rank(x))
        sizes = {each.shape[axis] for each in self.values[x].arrays}
        need(len(sizes) == 1 and 0 < max(sizes) <= 2048)
        return sizes.pop()

    def name(self):
        self.names += 1
        return f"v{self.names}"

    def constant(self, value):
        name = super().constant(value)
        self.values[name] = Value([_widened(self.constants[name])] * len(self.feeds))
        return name

    def op(self, kind, *operands, results=1, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in operands]
        outputs = [self.name() for _ in range(results)]
        self.nodes.append(node(kind, " ".join(names), " ".join(outputs), **attributes))
        self.compute(self.nodes[-1])
        return outputs[0] if results == 1 else outputs

    def compute(self, given):
        wide = onnx.NodeProto.FromString(given.SerializeToString())
        for each in wide.attribute:
            if each.name == "to" and each.i == onnx.TensorProto.FLOAT16:
                each.i = onnx.TensorProto.FLOAT
        operands = {name: self.values[name] for name in given.input if name}
        is_exact = not any(each.rounded for each in operands.values())
        need(is_exact or given.op_type not in ("Sign", "TopK", "DynamicQuantizeLinear"))
        arrays = self._run(wide, {name: each.arrays for name, each in operands.items()})
        rounded = arrays
        if not is_exact:
            rounded = self._run(wide, {name: each.rounded or each.arrays for name, each in operands.items()})
        for name, plain, near in zip(given.output, arrays, rounded, strict=True):
            need(plain[0].size and plain[0].ndim <= 5)
            if plain[0].dtype != F32:
                need(is_exact or given.op_type in ("Shape", "Size"))
                self.values[name] = Value(plain)
                continue
            need(all(np.abs(each).max(initial=0) < MOST_VALUE for each in plain))
            stays = is_exact and given.op_type in EXACT and all(map(self._is_short, plain))
            self.values[name] = Value(plain, None if stays else [self._round(each) for each in near])

    def _run(self, wide, operands):
        feeds = [dict(zip(operands, each, strict=True)) for each in zip(*operands.values(), strict=True)]
        proto = model([wide], feeds, " ".join(wide.output), opset=OPSET, ir_version=11).SerializeToString()
        settings, results = _bounded_settings(), []
        try:
            theirs = ort.InferenceSession(proto, settings, ["CPUExecutionProvider"])
            for feed in feeds:
                results.append([each.copy() for each in theirs.run(None, feed)])
                need(all(each.size <= self.most_elements for each in results[-1]))
        except Exception as error:
            raise UnfitError from error
        return [list(each) for each in zip(*results, strict=True)]

    def _is_short(self, x):
        return np.array_equal(np.rint(x * 16), x * 16) and (self.dtype == F32 or np.all(self._round(x) == x))

    def _round(self, x):
        if self.dtype == F16:
            return x.astype(F16).astype(F32)
        return np.asarray((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(F32)

    def _take_body(self, mark, inputs, outputs):
        body = graph(self.nodes[mark:], inputs, outputs)
        del self.nodes[mark:]
        return body

    def _add_result(self, kind, operands, value, **attributes):
        name = self.name()
        self.nodes.append(node(kind, " ".join(operands), name, **attributes))
        self.values[name] = value
        return name

    def branch(self, condition, then, otherwise):
        """An If of two functions that add nodes, and give a name."""
        bodies, sides = [], []
        for build in (otherwise, then):
            mark, name = len(self.nodes), build()
            bodies.append(self._take_body(mark, [], [tensor(name, self.dtype)]))
            sides.append(self.values[name])
        need(sides[0].arrays[0].ndim == sides[1].arrays[0].ndim)
        taken = [(i, sides[bool(each)]) for i, each in enumerate(self.values[condition].arrays)]
        rounded = [(side.rounded or side.arrays)[i] for i, side in taken]
        value = Value(
            [side.arrays[i] for i, side in taken], rounded if any(x.rounded for x in sides) else None
        )
        return self._add_result("If", [condition], value, else_branch=bodies[0], then_branch=bodies[1])

    def loop(self, x, trips, build):
        """A Loop that carries `x` through `build`."""
        mark, (trip, go, again, carried) = len(self.nodes), (self.name() for _ in range(4))
        self.values[carried] = self.values[x]
        result = build(carried)
        need(self.rank(result) == self.rank(x))
        need(not any(each.op_type in ("If", "Loop") for each in self.nodes[mark:]))
        for _ in range(trips - 1):
            self.values[carried] = self.values[result]
            for each in self.nodes[mark:]:
                self.compute(each)
        self.nodes.append(node("Identity", go, again))
        inputs = [tensor(trip, np.int64, []), tensor(go, bool, []), tensor(carried, self.dtype)]
        body = self._take_body(mark, inputs, [tensor(again, bool, []), tensor(result, self.dtype)])
        return self._add_result(
            "Loop", [self.constant(np.int64(trips)), "_", x], self.values[result], body=body
        )

    def model(self, outputs):
        return model(self.nodes, self.feeds, " ".join(outputs), self.constants, OPSET, ir_version=11)

    def verify(self, name, feed, actual):
        """Asserts that `actual` is the value of that name, for the feed with that number."""
        arrays, rounded = self.values[name]
        wanted, allowed = arrays[feed], 0
        assert actual.shape == wanted.shape, f"{name} of feed {feed}: {actual.shape}, not {wanted.shape}"
        if rounded:
            error = max(np.abs(a - b).max(initial=0) for a, b in zip(arrays, rounded, strict=True))
            allowed = (8 * error + np.abs(wanted).max(initial=0.01) / 256) / (1 if self.dtype == F16 else 64)
        distance = np.abs(actual.astype(F32) - wanted).max(initial=0)
        assert distance <= allowed, f"{name} of feed {feed}, {wanted.shape}: off by {distance}, not {allowed}"

"""Builds small models, and compares the provider with ONNX Runtime's CPU provider.

Tests run on MLX's CPU, or with ONNXRUNTIME_EP_MLX_DEVICE=gpu on the GPU. Fallback is always off.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep

from onnx import TensorProto, helper, numpy_helper

DEVICE = os.environ.get("ONNXRUNTIME_EP_MLX_DEVICE", "cpu")
ON_GPU = DEVICE == "gpu"
MICROSOFT = "com.microsoft"
F16, F32, F64, I32, I64 = np.float16, np.float32, np.float64, np.int32, np.int64
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-4, "float64": 1e-10}


def seeded(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def normal(random, *shape, dtype=F32, scale=1.0):
    return np.asarray(random.standard_normal(shape) * scale).astype(dtype)


def ints(*values):
    return np.array(values, I64)


def node(op, inputs, outputs, **attributes):
    """Names are separated by spaces, and `_` leaves one out."""
    names = [["" if name == "_" else name for name in text.split()] for text in (inputs, outputs)]
    return helper.make_node(op, *names, **attributes)


def ms(op, inputs, outputs="y", **attributes):
    return node(op, inputs, outputs, domain=MICROSOFT, **attributes)


def tensor(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def graph(nodes, inputs, outputs, constants=None):
    """`inputs` are value infos; `outputs` are too, or names whose types ONNX Runtime infers."""
    if isinstance(outputs, str):
        outputs = [helper.make_empty_tensor_value_info(name) for name in outputs.split()]
    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    return helper.make_graph(nodes, "test", inputs, outputs, weights)


def loop_body(nodes, carried, results):
    """Of a Loop that never stops itself. `carried` and `results` are value infos."""
    nodes = [*nodes, node("Identity", "going", "again")]
    inputs = [tensor("i", I64, []), tensor("going", bool, []), *carried]
    return graph(nodes, inputs, [tensor("again", bool), *results])


def declare(name, arrays):
    """A size that differs between the feeds is symbolic; if the ranks differ, the shape is unknown."""
    shape = None
    if len({array.ndim for array in arrays}) == 1:
        sizes = zip(*(array.shape for array in arrays), strict=True)
        shape = [each[0] if len(set(each)) == 1 else f"{name}_{i}" for i, each in enumerate(sizes)]
    return tensor(name, arrays[0].dtype, shape)


def model(nodes, feeds, outputs="y", constants=None, opset=21, ir_version=10):
    """A model whose inputs are declared from `feeds`, a list of dicts."""
    inputs = [declare(name, [np.asarray(feed[name]) for feed in feeds]) for name in feeds[0]]
    opsets = [helper.make_opsetid("", opset)]
    versions = {MICROSOFT: 1, "ai.onnx.ml": 3}
    opsets += [helper.make_opsetid(*each) for each in versions.items()]
    return helper.make_model(
        graph(nodes, inputs, outputs, constants), opset_imports=opsets, ir_version=ir_version
    )


def _settings(optimize):
    settings = ort.SessionOptions()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = 1
    if not optimize:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return settings


def _source(proto):
    return proto if isinstance(proto, str | Path) else proto.SerializeToString()


def session(proto, optimize=False, fallback=False, **options):
    """Our session. Without `optimize`, ONNX Runtime hands us the nodes as they are written."""
    settings = _settings(optimize)
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not fallback)))
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return mlx_ep.InferenceSession(_source(proto), settings, **{"device": DEVICE, **options})


def reference(proto):
    return ort.InferenceSession(_source(proto), _settings(False), providers=["CPUExecutionProvider"])


def partitions(ours):
    """How many groups of nodes the provider took."""
    return sum(part.ep_name == mlx_ep.EP_NAME for part in ours.get_provider_graph_assignment_info())


def _to_value(array):
    proto = numpy_helper.from_array(np.asarray(array))
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(proto.dims), proto.data_type)
    assert value.tensor_size_in_bytes() == len(proto.raw_data)
    if proto.raw_data:
        ctypes.memmove(value.data_ptr(), proto.raw_data, len(proto.raw_data))
    return value


def _from_value(value):
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return numpy_helper.to_array(
        TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=data)
    )


def run_any(ours, feed):
    """`ours.run` for tensors of any type: bfloat16, float8 and int4 are arrays of ml_dtypes."""
    values = {name: _to_value(array) for name, array in feed.items()}
    return [_from_value(value) for value in ours.run_with_ort_values(None, values)]


def assert_close(actual, expected, tolerance=None):
    """Shapes, types and integers must be equal. `tolerance` is both relative and absolute."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.name not in TOLERANCES:
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = TOLERANCES[expected.dtype.name] if tolerance is None else tolerance
    np.testing.assert_allclose(actual.astype(F64), expected.astype(F64), rtol=tolerance, atol=tolerance)


def compare(proto, feeds, tolerance=None, expected=None, **options):
    """Runs all feeds on one session, then the first twice more, which a GPU replays.

    The oracle is the CPU provider, or `expected(feed)`, which gives the list of outputs.
    """
    ours = session(proto, **options)
    if expected is None:
        theirs = reference(proto)
        expected = lambda feed: theirs.run(None, feed)  # noqa: E731
    feeds = [{name: np.asarray(value) for name, value in feed.items()} for feed in feeds]
    results = [ours.run(None, feed) for feed in feeds]
    for feed, outputs in zip(feeds, results, strict=True):
        for actual, wanted in zip(outputs, expected(feed), strict=True):
            assert_close(actual, np.asarray(wanted), tolerance)
    for _ in range(2 if ON_GPU else 1):
        for again, first in zip(ours.run(None, feeds[0]), results[0], strict=True):
            assert again.tobytes() == first.tobytes(), "the same input gave other bits"
    return ours


def check(nodes, feeds, outputs="y", constants=None, opset=21, **arguments):
    """`model` and `compare` in one."""
    return compare(model(nodes, feeds, outputs, constants, opset), feeds, **arguments)


def multiply(x, w, is_constant=True):
    """Our MatMul of two arrays."""
    feed, constants = ({"x": x}, {"w": w}) if is_constant else ({"x": x, "w": w}, {})
    proto = model([node("MatMul", "x w", "y")], [feed], constants=constants)
    return session(proto).run(None, feed)[0]


def lowered(proto, feed, **options):
    """The text of the IR that reaches the back end, and on a GPU of its steps."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ir.txt")
        session(proto, dump_ir=path, **options).run(None, feed)
        return path.read_text()


class Counting:
    """How far the process's counters have moved since this was made."""

    def __init__(self):
        self.start = mlx_ep.counters()

    def __getattr__(self, name):
        return mlx_ep.counters()[name] - self.start[name]


def run_python(code, **variables):
    """Runs `code` in a new process that can import this module."""
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = {
        **os.environ,
        "PYTHONPATH": paths,
        **{name: str(value) for name, value in variables.items()},
    }
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=600
    )

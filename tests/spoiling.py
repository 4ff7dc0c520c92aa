"""Makes a valid model or feed invalid, or at least strange, in one place."""

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as Unimplemented

import onnx
from onnx import AttributeProto, numpy_helper

INTEGERS = [0, 1, -1, 2, 3, -7, 64, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
FLOATS = [np.nan, np.inf, -np.inf, -1, 0, 1e-30, 3e9]


def _pick(random, choices):
    return choices[random.integers(len(choices))]


def spoiled(random, array):
    """The array with one extreme element, another size on one axis, or another rank."""
    shape, choice = list(array.shape), random.random()
    if choice < 0.5 and array.size and array.dtype.kind in "iuf":
        extreme = np.array(_pick(random, FLOATS if array.dtype.kind == "f" else INTEGERS))
        array = array.copy()
        with np.errstate(over="ignore"):
            array.flat[random.integers(array.size)] = extreme.astype(array.dtype)
        return array
    if choice < 0.8 and shape:
        shape[random.integers(len(shape))] = random.choice([0, 1, 17])
    else:
        shape = shape[1:] if choice < 0.9 else [1, *shape]
    return np.resize(array, shape)


def _spoil_attribute(random, attribute):
    values = attribute.ints or attribute.floats or attribute.strings
    extremes = INTEGERS if attribute.ints else FLOATS if attribute.floats else [b"", b"%n"]
    if attribute.type == AttributeProto.INT:
        attribute.i = _pick(random, INTEGERS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = _pick(random, FLOATS)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = _pick(random, [b"", b"%n%s", attribute.s.swapcase(), attribute.s * 999])
    elif attribute.type == AttributeProto.TENSOR:
        attribute.t.CopyFrom(numpy_helper.from_array(spoiled(random, numpy_helper.to_array(attribute.t))))
    elif values and random.random() < 0.6:
        values[random.integers(len(values))] = _pick(random, extremes)
    elif values and random.random() < 0.5:
        values.pop()
    else:
        values.extend(list(values) * _pick(random, [1, 12]))


def _nodes(graph):
    for each in graph.node:
        yield each
        for attribute in each.attribute:
            yield from _nodes(attribute.g)


def with_open_shapes(proto):
    """A copy that declares no shapes, so that ONNX Runtime lets bad ones through to the provider."""
    proto = onnx.load_from_string(proto.SerializeToString())
    del proto.graph.value_info[:]
    for each in [*proto.graph.input, *proto.graph.output]:
        if each.type.HasField("tensor_type"):
            each.type.tensor_type.ClearField("shape")
    return proto


def spoiled_model(random, proto):
    """`with_open_shapes`, and one attribute or constant is spoiled, or an attribute or operand is gone."""
    proto, choice = with_open_shapes(proto), random.random()
    nodes, constants = list(_nodes(proto.graph)), proto.graph.initializer
    attributes = [(each, attribute) for each in nodes for attribute in each.attribute]
    if attributes and choice < 0.6:
        owner, attribute = _pick(random, attributes)
        if choice < 0.05:
            owner.attribute.remove(attribute)
        else:
            _spoil_attribute(random, attribute)
    elif constants and choice < 0.9:
        victim = _pick(random, constants)
        victim.CopyFrom(numpy_helper.from_array(spoiled(random, numpy_helper.to_array(victim)), victim.name))
    elif inputs := _pick(random, nodes).input:
        inputs[random.integers(len(inputs))] = _pick(random, ["", *inputs])
    return proto


def is_refused(call, *arguments, **options):
    """Anything but a result or a clear error fails the test, as a crash does."""
    try:
        call(*arguments, **options)
    except (Fail, InvalidArgument, InvalidGraph, Unimplemented) as error:
        assert "MLX:" not in str(error) and "CUDA error" not in str(error), "bad input was passed on"
        return True
    return False

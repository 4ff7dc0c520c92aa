"""Bad input gives an error that names its cause, and the session works afterwards."""

import layers
import numpy as np
import pytest
from harness import F32, I32, assert_close, ints, model, node, normal, reference, session
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument


def fails_then_works(proto, bad, good, message, error=InvalidArgument, **options):
    ours, expected = session(proto, **options), reference(proto).run(None, good)[0]
    for _ in range(3):
        with pytest.raises(error, match=message):
            ours.run(None, bad)
        assert_close(ours.run(None, good)[0], expected)


def test_mismatched_shapes(random):
    good, bad = ({"a": normal(random, 2, 3), "b": normal(random, n, 3)} for n in (2, 5))
    proto = model([node("Add", "a b", "y", name="sum")], [good, bad])
    fails_then_works(proto, bad, good, r"node 'sum' \(Add\): shapes \[2, 3\] and \[5, 3\] do not broadcast")


@pytest.mark.parametrize("enable_compile", [True, False])
@pytest.mark.parametrize("token", [layers.VOCABULARY, -layers.VOCABULARY - 1, 2**40])
def test_token_out_of_range(random, token, enable_compile):
    good = layers.tokens(random, 2, 9)
    bad = {**good, "ids": good["ids"].copy()}
    bad["ids"][1, 4] = token
    message = rf"\(Gather\): an index is out of range \(found {token}, and the size is 50\)"
    fails_then_works(
        layers.encoder(random, [good], layers=0), bad, good, message, enable_compile=enable_compile
    )


def test_integer_division():
    good = {"a": np.array([-7, 7, -(2**31) + 1], I32), "b": np.array([2, -2, -1], I32)}
    proto = model([node("Div", "a b", "y")], [good])
    fails_then_works(proto, {**good, "b": np.array([1, 0, 1], I32)}, good, "divided by zero")
    assert session(proto).run(None, {**good, "a": np.full(3, -(2**31), I32)})[0][2] == -(2**31)


@pytest.mark.parametrize("shape", [(5, 5), (-1, -1), (2**62, 4), (-3, -2)])
def test_bad_reshape(shape):
    good = {"x": np.ones(6, F32), "shape": ints(2, 3)}
    fails_then_works(
        model([node("Reshape", "x shape", "y")], [good]), {**good, "shape": ints(*shape)}, good, "Reshape"
    )


def test_a_tensor_larger_than_memory():
    good, bad = ({"a": np.ones((n, 1), F32), "b": np.ones((1, n), F32)} for n in (2, 900_000))
    nodes = [node("MatMul", "a b", "p"), node("ReduceSum", "p", "y")]
    fails_then_works(model(nodes, [good, bad]), bad, good, "bytes|node 'y'.*past the limit", Fail)

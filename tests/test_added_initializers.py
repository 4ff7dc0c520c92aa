"""Values that SessionOptions.add_initializer puts in the place of a model's own."""

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import DEVICE, F32, graph, model, node, tensor

FEED = {"x": np.ones((2, 64), F32), "flag": np.array(True)}
WEIGHTS = {"w": np.ones((64, 64), F32), "v": np.ones(64, F32)}
TWOS = ort.OrtValue.ortvalue_from_numpy(2 * WEIGHTS["w"])


def layer(in_body=False):
    product = node("MatMul", "s w", "p")
    if in_body:
        body = graph([node("MatMul", "s w", "q")], [], [tensor("q", F32)])
        product = node("If", "flag", "p", then_branch=body, else_branch=body)
    nodes = [node("Mul", "x v", "s"), product, node("Neg", "p", "y")]
    return model(nodes, [FEED], constants=WEIGHTS).SerializeToString()


def settings():
    made = ort.SessionOptions()
    made.add_initializer("w", TWOS)
    made.log_severity_level = 2
    return made


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("in_body", [False, True])
def test_the_added_value_counts(in_body, by_name, capfd):
    if by_name:
        ours = ort.InferenceSession(layer(in_body), settings(), providers=mlx_ep.providers(DEVICE))
    else:
        ours = mlx_ep.InferenceSession(layer(in_body), settings(), device=DEVICE)
    np.testing.assert_array_equal(ours.run(None, FEED)[0], np.full((2, 64), -128))
    assert "added_initializers=model" in capfd.readouterr().err


def test_only_its_readers_are_declined_unless_it_is_said_to_be_the_models():
    found = mlx_ep.explain(layer(), settings(), inputs=FEED, device=DEVICE)
    assert (found.claimed, [each.operator for each in found.declined]) == (2, ["MatMul"])
    assert "'w'" in found.declined[0].reason
    found = mlx_ep.explain(layer(), settings(), inputs=FEED, device=DEVICE, added_initializers="model")
    assert (found.claimed, found.partitions) == (3, 1)

"""I/O binding: one buffer as input and output, and tensors that stay on the device."""

import harness
import numpy as np
import onnxruntime as ort
import pytest
from harness import DEVICE, F32, ints, model, node, normal, run_python, session
from test_partitioning import foreign

ON_DEVICE = ("gpu", 0, 0x106B)


def run_bound(ours, values, outputs):
    """`outputs` maps each output to the input whose buffer it takes."""
    binding = ours.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name, source in outputs.items():
        binding.bind_ortvalue_output(name, values[source])
    ours.run_with_iobinding(binding)


def outputs_swap_their_inputs(*place):
    random = harness.seeded("swap")
    feed = {"a": normal(random, 40, 40), "b": normal(random, 40, 40), "n": ints(5, 6)}
    nodes = [
        node("Transpose", "b", "x"),
        node("Identity", "a", "y"),
        node("Shape", "a", "size"),
        node("Neg", "n", "m"),
    ]
    ours = session(model(nodes, [feed], "x y size m"))
    for _ in range(3):
        values = {
            name: ort.OrtValue.ortvalue_from_numpy(value.copy(), *place) for name, value in feed.items()
        }
        run_bound(ours, values, {"x": "a", "y": "b", "size": "n"})
        for name, expected in [("a", feed["b"].T), ("b", feed["a"]), ("n", ints(40, 40))]:
            np.testing.assert_array_equal(values[name].numpy(), expected)


def a_cache_is_updated_in_place(*place):
    feed = {"past": np.zeros((6, 4), F32), "at": ints(0)[None], "row": np.ones((1, 4), F32)}
    ours = session(model([node("ScatterND", "past at row", "present")], [feed], "present"))
    values = {name: ort.OrtValue.ortvalue_from_numpy(value, *place) for name, value in feed.items()}
    for step in (1, 2, 3, 4):
        values["at"].update_inplace(ints(step)[None])
        run_bound(ours, values, {"present": "past"})
    values["at"].update_inplace(ints(6)[None])
    with pytest.raises(Exception, match="out of range"):
        run_bound(ours, values, {"present": "past"})
    del ours
    np.testing.assert_array_equal(values["past"].numpy()[:, 0], [0, 1, 1, 1, 1, 0])


def test_host_buffers():
    outputs_swap_their_inputs()
    a_cache_is_updated_in_place()


def with_device_tensors():
    outputs_swap_their_inputs(*ON_DEVICE)
    a_cache_is_updated_in_place(*ON_DEVICE)
    random = harness.seeded("plain")
    feeds = [{"x": normal(random, 24), "shape": ints(n, -1)} for n in (2, 3)]
    harness.check([node("Reshape", "x shape", "r"), node("NonZero", "r", "y")], feeds)
    harness.check(
        [node("Neg", "x", "a"), *foreign("a", "b"), node("Add", "a b", "y")],
        [{"x": normal(random, 5)}],
        fallback=True,
    )
    with pytest.raises(Exception, match="device_tensors is 0, but the library was registered with 1"):
        harness.check([node("Neg", "x", "y")], feeds, device_tensors=False)


def test_device_tensors():
    code = "import test_binding; test_binding.with_device_tensors()"
    done = run_python(code, ONNXRUNTIME_EP_MLX_DEVICE=DEVICE, ONNXRUNTIME_EP_MLX_DEVICE_TENSORS=1)
    assert (done.returncode, done.stderr) == (0, "")

"""I/O binding: one buffer as input and output, and tensors that stay on the device."""

import importlib.util
import itertools

import harness
import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import DEVICE, F32, I32, ints, model, node, normal, run_python, session
from test_host_caches import CACHES, HEADS, Conversation, two_layers
from test_partitioning import foreign

from onnx import TensorProto, helper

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
    feed = {"past": np.zeros((6, 64), F32), "at": ints(0)[None], "row": np.ones((1, 64), F32)}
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


def in_any_order():
    x = normal(harness.seeded("order"), 40, 40)
    for order in itertools.permutations(["session", "binding", "input", "output"]):
        ours = session(model([node("Neg", "x", "y")], [{"x": x}]))
        held = {"session": ours, "binding": ours.io_binding()}
        held |= {name: ort.OrtValue.ortvalue_from_numpy(x, *ON_DEVICE) for name in ("input", "output")}
        held["binding"].bind_ortvalue_input("x", held["input"])
        held["binding"].bind_ortvalue_output("y", held["output"])
        ours.run_with_iobinding(held["binding"])
        del ours
        for name in order:
            if "output" in held:
                np.testing.assert_array_equal(held["output"].numpy(), -x)
            del held[name]


def with_a_decoder():
    """Its caches stay on the device, and its other tensors come and go."""
    random, ours = harness.seeded("decoder"), session(two_layers())
    talk, binding = Conversation(ours, random, capacity=1500), ours.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(x, *ON_DEVICE) for name, x in talk.caches.items()}
    for step, tokens in enumerate([120, *[1] * 16]):
        feed, counting = talk.feed(tokens), harness.Counting()
        wanted = talk.expect(feed | {name: value.numpy() for name, value in values.items()})
        for name in ("x", "mask"):
            binding.bind_cpu_input(name, feed[name])
        binding.bind_output("y")
        for present, past in CACHES.items():
            binding.bind_ortvalue_input(past, values[past])
            binding.bind_ortvalue_output(present, values[past])
        ours.run_with_iobinding(binding)
        harness.assert_close(binding.get_outputs()[0].numpy(), wanted[0])
        harness.assert_close(values["pv1"].numpy()[:, :, : talk.lengths[0]], wanted[4])
        assert step < 13 or not harness.ON_GPU or counting.replays


def with_lengths_on_the_device():
    """They are read once, and not by each layer."""
    random = harness.seeded("lengths")
    feed = {"x": normal(random, 1, 1, 128), "past": normal(random, 1, 2, 9, 16), "all": np.full(300, 5, I32)}
    nodes = [node("ReduceMax", "all", "total"), node("Sub", "total one", "last")]
    nodes += [
        node("GroupQueryAttention", "x _ _ past past last total", f"y{n} k{n} v{n}", scale=0.1 * n, **HEADS)
        for n in (1, 2, 3)
    ]
    counting = harness.Counting()
    harness.check(nodes, [feed], "y1 y2 y3", {"one": np.ones(1, I32)})
    assert counting.lowerings == 2


def doubling():
    return session(model([node("Add", "x x", "y")], [{"x": np.zeros(n, F32)} for n in (1, 2)]))


def with_torch():
    import torch

    ours, x = doubling(), torch.zeros(1 << 20, device="cuda")
    y, binding = torch.empty_like(x), ours.io_binding()
    mlx_ep.bind_cuda_tensors(binding, {"x": x}, {"y": y})
    for value in (1, 2, 3, 4):
        torch.cuda._sleep(10_000_000)
        x.fill_(value)
        ours.run_with_iobinding(binding)
        assert (y == 2 * value).all()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10_000_000)
        x.fill_(5)
        mlx_ep.bind_cuda_tensors(binding, {"x": x[1:]}, {"y": x[1:]})
        ours.run_with_iobinding(binding)
        assert x[0] == 5 and (x[1:] == 10).all()
    binding.bind_input("x", "cuda", 0, F32, [len(y)], y.data_ptr())
    binding.bind_output("y", "cuda", 0, F32, [len(x)], x.data_ptr())
    ours.run_with_iobinding(binding)
    assert (x == 16).all()
    for size in (4, 1 << 12):
        value = ort.OrtValue.ortvalue_from_numpy(np.ones(size, F32), *ON_DEVICE)
        shared = torch.from_dlpack(value)
        torch.cuda._sleep(10_000_000)
        shared.fill_(3)
        assert (ours.run_with_ort_values(None, {"x": value})[0].numpy() == 6).all()
    with pytest.raises(ValueError, match="'x' is not contiguous"):
        mlx_ep.bind_cuda_tensors(binding, {"x": x[::2]})


def with_cupy():
    import cupy

    ours = doubling()
    binding, y = ours.io_binding(), cupy.empty(1000, F32)
    mlx_ep.bind_cuda_tensors(binding, {"x": cupy.asarray(np.arange(1000, dtype=F32))}, {"y": y})
    cupy.asarray(np.zeros(1000, F32))  # it would take the input's memory, had that been freed
    ours.run_with_iobinding(binding)
    np.testing.assert_array_equal(y.get(), 2 * np.arange(1000))


def with_sequences_and_optionals():
    feed = {"x": np.arange(10_000, dtype=F32)}
    join = node("ConcatFromSequence", "s", "y", axis=0)
    given = model([join], [feed])
    given.graph.input[0].CopyFrom(helper.make_tensor_sequence_value_info("s", TensorProto.FLOAT, None))
    y = session(given, fallback=True).run(None, {"s": [feed["x"]] * 2})[0]
    np.testing.assert_array_equal(y, np.tile(feed["x"], 2))
    for nodes, repeats in [
        ([node("SequenceConstruct", "a a", "s"), join], 2),
        ([node("Optional", "a", "s"), node("OptionalGetElement", "s", "y")], 1),
    ]:
        ours = session(model([node("Neg", "x", "a"), *nodes], [feed], "y s"), fallback=True)
        np.testing.assert_array_equal(ours.run(None, feed)[0], np.tile(-feed["x"], repeats))


def check_apart(*functions):
    code = "import test_binding" + "".join(f"; test_binding.{name}()" for name in functions)
    done = run_python(code, ONNXRUNTIME_EP_MLX_DEVICE=DEVICE, ONNXRUNTIME_EP_MLX_DEVICE_TENSORS=1)
    assert (done.returncode, done.stderr) == (0, "")


def test_device_tensors():
    check_apart(
        "with_device_tensors",
        "in_any_order",
        "with_a_decoder",
        "with_lengths_on_the_device",
        "with_sequences_and_optionals",
    )


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_tensors_of_other_libraries(library):
    if not harness.ON_GPU or not importlib.util.find_spec(library):
        pytest.skip(f"it needs a GPU and {library}")
    check_apart(f"with_{library}")


def test_only_cuda_tensors_are_bound_as_such():
    with pytest.raises(ValueError, match="'x' is not in CUDA memory"):
        mlx_ep.bind_cuda_tensors(doubling().io_binding(), {"x": np.zeros(2, F32)})

"""The CPU's own kernels: each instruction set, sizes that cross their tiles, threads and memory."""

import math

import ml_dtypes
import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import (
    F16,
    F32,
    F64,
    MICROSOFT,
    ON_GPU,
    Counting,
    check,
    compare,
    graph,
    ints,
    lowered,
    model,
    node,
    normal,
    run_any,
    seeded,
    session,
    tensor,
)

pytestmark = pytest.mark.skipif(ON_GPU, reason="these kernels are the CPU's")


@pytest.fixture(autouse=True)
def _not_as_metal(monkeypatch):
    monkeypatch.delenv("ONNXRUNTIME_EP_MLX_TEST_CAPABILITIES", raising=False)


@pytest.fixture(params=[4, 8, 16])
def _each_width(request, monkeypatch):
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_TEST_LANES", str(request.param))


each_width = pytest.mark.usefixtures("_each_width")


def test_only_the_compiled_cpu_takes_them(monkeypatch):
    feed = {"x": np.ones((2, 3), F32)}
    nodes = [node("Exp", "x", "e"), node("Add", "e x", "s"), node("ArgMax", "s", "y")]
    proto = model(nodes, [feed])
    assert lowered(proto, feed).splitlines()[-2:] == ["cpu map", "mlx argmax"]
    assert "cpu map" not in lowered(proto, feed, enable_compile=False)
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_TEST_CAPABILITIES", "metal")
    assert "cpu map" not in lowered(proto, feed)


FUNCTIONS = {
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
}


@each_width
@pytest.mark.parametrize("op", FUNCTIONS)
def test_functions_are_right_to_a_few_last_places(op):
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 3000), np.linspace(0, 110, 8801), [np.inf, np.nan]])
    feed = {"x": np.concatenate([sizes, -sizes]).astype(F32)}
    (actual,) = session(model([node(op, "x", "y")], [feed])).run(None, feed)
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[op](feed["x"].astype(F64)).astype(F32)
    np.testing.assert_allclose(actual, expected, rtol=4e-7, atol=3e-45)


@each_width
@pytest.mark.parametrize("dtype", [F16, ml_dtypes.bfloat16])
def test_every_half_and_the_floats_around_it(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        floats = halves.astype(F32)
        ties = floats[:-1] / 2 + floats[1:] / 2
        around = np.concatenate([floats, ties, np.nextafter(ties, F32(0)), F32([65519, 65520, 3.4e38])])
        for x, to in ((halves, F32), (around, dtype)):
            cast = node("Cast", "x", "y", to=tensor("y", to).type.tensor_type.elem_type)
            (actual,) = run_any(session(model([cast], [{"x": x}])), {"x": x})
            np.testing.assert_array_equal(actual.astype(F32), x.astype(to).astype(F32))


@each_width
@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("transposed", [0, 1])
def test_products(dtype, transposed):
    random = seeded("products")
    feeds = []
    for m, k, n in [(1, 1100, 70), (3, 5, 3), (7, 257, 64), (800, 33, 130), (13, 600, 47), (2, 1, 1)]:
        w = normal(random, *((n, k) if transposed else (k, n)), dtype=dtype, scale=k**-0.5)
        feeds.append({"x": normal(random, m, k, dtype=dtype), "w": w, "b": normal(random, n, dtype=dtype)})

    def expected(feed):
        w = feed["w"].astype(F64)
        return [(feed["x"] @ (w.T if transposed else w) + feed["b"]).astype(dtype)]

    check([node("Gemm", "x w b", "y", transB=transposed)], feeds, expected=expected)


@each_width
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_products_of_bytes_are_exact(dtype):
    random = seeded("bytes")
    weight = random.integers(250, 256, (1300, 70)).astype(dtype)
    feeds = [{"x": random.integers(250, 256, (rows, 1300), np.uint8)} for rows in (2, 401)]
    expected = lambda feed: [feed["x"].astype(np.int32) @ weight]  # noqa: E731
    check([node("MatMulInteger", "x w", "y")], feeds, constants={"w": weight}, expected=expected)


@each_width
@pytest.mark.parametrize("seed", range(8))
def test_convolutions(seed):
    random = seeded(f"convolution {seed}")
    groups, channels, filters = [(1, 37, 70), (21, 1, 1), (3, 5, 18), (40, 1, 1)][seed % 4]
    axes = 1 + seed // 4
    weight = normal(random, groups * filters, channels, *random.integers(1, 5, axes), scale=0.2)
    strides, dilations = random.integers(1, 3, (2, axes)).tolist()
    pads = random.integers(0, 3, 2 * axes).tolist()
    conv = node("Conv", "x w", "y", group=groups, strides=strides, dilations=dilations, pads=pads)
    feeds = [{"x": normal(random, 2, groups * channels, *[size] * axes)} for size in (9, 41)]
    check([conv], feeds, constants={"w": weight})


@each_width
@pytest.mark.parametrize(("bits", "block"), [(4, 16), (4, 32), (4, 128), (8, 32), (2, 64)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_quantized_products(bits, block, has_zeros):
    random = seeded("quantized")
    k, n = 1130, 135
    blocks = -(-k // block)
    constants = {
        "w": random.integers(0, 256, (n, blocks, block * bits // 8), np.uint8),
        "scales": normal(random, n, blocks, scale=2**-bits / 16),
    }
    if has_zeros:
        constants["zeros"] = random.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8)
    sizes = {"K": k, "N": n, "bits": bits, "block_size": block}
    product = node("MatMulNBits", " ".join(["x", *constants]), "y", domain=MICROSOFT, **sizes)
    check([product], [{"x": normal(random, rows, k)} for rows in (1, 3, 20)], constants=constants)


@each_width
@pytest.mark.parametrize("is_causal", [0, 1])
def test_attention(is_causal):
    random = seeded("attention")
    feeds = [
        {name: normal(random, 2, 6 if name == "q" else 2, length, 24) for name in "qkv"}
        for length in (1, 5, 530)
    ]
    check([node("Attention", "q k v", "y", is_causal=is_causal)], feeds, opset=23)


@pytest.mark.parametrize("enable_compile", [True, False])
@pytest.mark.parametrize("shape", [(200_003, 1), (50_001, 9)])
def test_long_sums_keep_their_digits(shape, enable_compile):
    feed = {"x": 1.1 + normal(seeded("sums"), *shape, scale=1e-3)}
    check(
        [node("ReduceSum", "x axes", "y", keepdims=0)],
        [feed],
        constants={"axes": ints(0)},
        expected=lambda feed: [feed["x"].sum(0, F64).astype(F32)],
        tolerance=1e-6,
        enable_compile=enable_compile,
    )


@pytest.mark.parametrize("enable_compile", [True, False])
def test_reductions_of_strided_views(enable_compile):
    random = seeded("strided")
    for _ in range(40):
        order = random.permutation(3)
        nodes = [node("Slice", "x starts ends all steps", "s"), node("Transpose", "s", "t", perm=order)]
        nodes.append(node(random.choice(["ReduceMax", "ReduceSum"]), "t axes", "y"))
        constants = {
            "starts": random.integers(0, 2, 3),
            "ends": random.integers(3, 50, 3),
            "all": ints(0, 1, 2),
            "steps": random.integers(1, 4, 3),
            "axes": random.permutation(3)[: random.integers(1, 3)],
        }
        feed = {"x": normal(random, *random.integers(3, 50, 3))}
        check(nodes, [feed], constants=constants, enable_compile=enable_compile)


def test_a_value_that_is_both_carried_and_stacked():
    inputs = [tensor("i", np.int64, []), tensor("go", bool, []), tensor("state", F32)]
    nodes = [node("Identity", "go", "on"), node("Cos", "state", "next"), node("Identity", "next", "row")]
    body = graph(nodes, inputs, [tensor("on", bool), tensor("next", F32), tensor("row", F32)])
    nodes = [node("Loop", "n _ x", "last rows", body=body), node("Neg", "rows", "minus")]
    nodes += [node("Softmax", "minus", "weights"), node("Add", "weights last", "y")]
    check(nodes, [{"x": normal(seeded("loop"), 4, 5)}], constants={"n": np.array(30)})


def network(random):
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("Gelu", "c", "g"), node("Softmax", "g", "s")]
    nodes += [node("MatMul", "s g", "m"), node("ReduceMean", "m axes", "y")]
    feed = {"x": normal(random, 2, 16, 64, 64)}
    return model(
        nodes, [feed], "m y", {"w": normal(random, 80, 16, 3, 3, scale=0.1), "axes": ints(2, 3)}
    ), feed


def test_the_number_of_threads_changes_no_bit():
    proto, feed = network(seeded("threads"))
    alone = compare(proto, [feed]).run(None, feed)
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 5
    shared = mlx_ep.InferenceSession(proto.SerializeToString(), settings, device="cpu").run(None, feed)
    assert [each.tobytes() for each in shared] == [each.tobytes() for each in alone]


def test_idle_memory_keeps_to_the_cache_limit_and_ends_with_the_session():
    proto, feed = network(seeded("memory"))
    counting = Counting()
    ours = session(proto, cache_limit_bytes=1 << 20)
    ours.run(None, feed)
    assert counting.device_bytes < 1 << 20
    del ours
    assert counting.device_bytes <= 0


def test_a_bound_cache_is_updated_where_it_is():
    """The limit leaves no room for a copy."""
    cache, row = np.zeros((4096, 1024), F32), np.ones((1, 1024), F32)
    feed = {"past": cache, "at": ints(7)[None], "row": row}
    nodes = [node("ScatterND", "past at row", "present"), node("ReduceSum", "present", "sum")]
    limit = mlx_ep.counters()["device_bytes"] + (1 << 20)
    ours = session(model(nodes, [feed], "sum present"), memory_limit_bytes=limit)
    binding, shared = ours.io_binding(), ort.OrtValue.ortvalue_from_numpy(cache)
    binding.bind_ortvalue_input("past", shared)
    binding.bind_output("sum")
    binding.bind_ortvalue_output("present", shared)
    binding.bind_cpu_input("row", row)
    for count in (1, 2, 3):
        binding.bind_cpu_input("at", ints(7 * count)[None])
        ours.run_with_iobinding(binding)
        assert binding.get_outputs()[0].numpy().item() == 1024 * count
    assert np.flatnonzero(shared.numpy()[:, 0]).tolist() == [7, 14, 21]

"""Caches in the caller's memory: which rows move, with and without `kv_cache=mirror`."""

import ctypes
import gc
import mmap
from concurrent.futures import ThreadPoolExecutor

import harness
import numpy as np
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import F16, F32, I32, I64, MICROSOFT, ON_GPU, ints, node, normal, tensor
from ops.test_caches import paged_feed, paged_oracle

import onnx

HEADS = {"domain": MICROSOFT, "num_heads": 4, "kv_num_heads": 2}
CACHES = {"nk0": "pk0", "nv0": "pv0", "nk1": "pk1", "nv1": "pv1"}
# By default the CPU's own kernels work in the caller's memory, and so would test none of this.
MODES = {"host": {"enable_compile": ON_GPU}, "mirror": {"kv_cache": "mirror"}}


def two_layers(*more):
    nodes = [
        node("ReduceSum", "mask one", "lengths", keepdims=0),
        node("Sub", "lengths one", "wide_last"),
        node("Cast", "wide_last", "last", to=onnx.TensorProto.INT32),
        node("Shape", "mask", "wide_total", start=1),
        node("Cast", "wide_total", "total", to=onnx.TensorProto.INT32),
        node("GroupQueryAttention", "x _ _ pk0 pv0 last total", "mixed nk0 nv0", **HEADS),
        node("Concat", "mixed mixed", "twice", axis=2),
        node("GroupQueryAttention", "twice _ _ pk1 pv1 last total", "y nk1 nv1", **HEADS),
        *more,
    ]
    inputs = [tensor("x", F32, ["batch", "new", 128]), tensor("mask", I64, ["batch", "total"])]
    inputs += [tensor(name, F32, ["batch", 2, "capacity", 16]) for name in CACHES.values()]
    graph = harness.graph(nodes, inputs, " ".join([nodes[-1].output[0], *CACHES]), {"one": ints(1)})
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(MICROSOFT, 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def run_in_place(ours, feed, places):
    """`places` maps outputs to the inputs whose arrays they take. Gives the first output."""
    binding = ours.io_binding()
    for each in feed.items():
        binding.bind_cpu_input(*each)
    binding.bind_output(ours.get_outputs()[0].name)
    for name, source in places.items():
        array = feed[source]
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    ours.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()


class Conversation:
    """Each step is checked against the CPU provider, from the caches as the caller holds them."""

    def __init__(self, ours, random, capacity=40, batch=1, proto=None):
        self.ours, self.theirs, self.random = ours, harness.reference(proto or two_layers()), random
        self.caches = {name: np.full((batch, 2, capacity, 16), np.nan, F32) for name in CACHES.values()}
        self.lengths = np.zeros(batch, I64)

    def feed(self, tokens):
        self.lengths = self.lengths + tokens
        mask = (np.arange(self.lengths.max()) < self.lengths[:, None]).astype(I64)
        return {"x": normal(self.random, len(mask), np.max(tokens), 128), "mask": mask, **self.caches}

    def expect(self, feed):
        rows = slice(feed["mask"].shape[1])
        pasts = {name: np.nan_to_num(feed[name][:, :, rows]) for name in self.caches}
        return self.theirs.run(None, feed | pasts)

    def step(self, tokens=1, places=CACHES):
        feed = self.feed(tokens)
        wanted, actual = self.expect(feed), run_in_place(self.ours, feed, places)
        self.caches = {CACHES[name]: feed[source] for name, source in places.items()}
        for entry, length in enumerate(self.lengths):
            harness.assert_close(actual[entry, :length], wanted[0][entry, :length])
            for cache, present in zip(self.caches.values(), wanted[1:], strict=True):
                harness.assert_close(cache[entry, :, :length], present[entry, :, :length])

    def steps(self, *tokens):
        for each in tokens:
            self.step(each)
        return self


@pytest.fixture(scope="module")
def sessions():
    return {mode: harness.session(two_layers(), **MODES[mode]) for mode in MODES}


@pytest.mark.parametrize("mode", MODES)
def test_a_conversation_outgrows_its_window(sessions, random, mode):
    talk = Conversation(sessions[mode], random, capacity=3000)
    talk.lengths += 1020
    for cache in talk.caches.values():
        cache[:, :, :1020] = normal(random, 1, 2, 1020, 16)
    talk.steps(1, 1, 2, 1, 1, 20)
    assert all(np.isnan(cache[:, :, 1046:]).all() for cache in talk.caches.values())


@pytest.mark.parametrize("mode", MODES)
def test_entries_of_unequal_lengths(sessions, random, mode):
    Conversation(sessions[mode], random, batch=3).steps(np.array([5, 2, 4]), 1, 1, 1)


def test_edits_count_by_default(sessions, random):
    talk = Conversation(sessions["host"], random).steps(5, 1)
    talk.caches["pv0"][0, 1, 2] = 9
    talk.step()


def test_a_mirror_moves_new_rows_alone(sessions, random):
    talk = Conversation(sessions["mirror"], random).steps(5, 1)
    feed = talk.feed(1)
    wanted = talk.expect(feed)[0]
    talk.caches["pv0"][0, 1, 2] = 9
    harness.assert_close(run_in_place(talk.ours, feed, CACHES), wanted)
    assert (talk.caches["pv0"][0, 1, 2] == 9).all()


def steps_before_forbidden_rows():
    talk = Conversation(harness.session(two_layers()), harness.seeded("rows"), capacity=4096)
    for name in talk.caches:
        cache = talk.caches[name] = np.frombuffer(mmap.mmap(-1, 1 << 19), F32).reshape(1, 2, 4096, 16)
        for unused in cache[0, :, 1024:]:
            start = ctypes.c_void_p(unused.ctypes.data)
            assert not ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(unused.nbytes), 0)
    talk.steps(5, 1, 1)


@pytest.mark.parametrize("capabilities", [""] if ON_GPU else ["", "metal"])
def test_unused_rows_are_never_touched(capabilities):
    code = "import test_host_caches; test_host_caches.steps_before_forbidden_rows()"
    done = harness.run_python(code, ONNXRUNTIME_EP_MLX_TEST_CAPABILITIES=capabilities)
    assert (done.returncode, done.stderr) == (0, "")


def test_rewinding_and_starting_over(sessions, random):
    talk = Conversation(sessions["mirror"], random).steps(6, 1, 1)
    talk.lengths -= 4
    talk.steps(1, 3)
    talk.lengths[:] = 0
    talk.steps(2, 1)


def test_a_mirror_sees_its_memory_given_to_another_sequence(sessions, random):
    first, second = (Conversation(sessions["mirror"], random).steps(tokens, 1) for tokens in (8, 4))
    first.step()
    for name, cache in first.caches.items():
        cache[:] = second.caches[name]
    first.lengths = second.lengths
    first.steps(1, 1)


def test_more_conversations_than_mirrors(sessions, random):
    talks = [Conversation(sessions["mirror"], random).steps(2) for _ in range(20)]
    for talk in talks * 2:
        talk.step()


def test_conversations_on_threads(sessions):
    def converse(seed):
        Conversation(sessions["mirror"], np.random.default_rng(seed)).steps(3, *[1] * 10)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(8)))


def test_finished_conversations_leave_no_mirrors(random):
    ours, talks, held = harness.session(two_layers(), kv_cache="mirror"), [], []
    for _ in range(6):
        talks.append(Conversation(ours, random, capacity=1024).steps(3, 1))
        held.append(mlx_ep.counters()["device_bytes"])
    assert held[-1] <= held[1]


@pytest.mark.parametrize("mode", MODES)
def test_presents_in_other_buffers(sessions, random, mode):
    talk = Conversation(sessions[mode], random).steps(4, 1)
    talk.step(places=CACHES | {"nk0": "pv0", "nv0": "pk0"})
    talk.step()
    feed = talk.feed(1)
    before, wanted = feed["pk1"].copy(), talk.expect(feed)
    actual = talk.ours.run(None, feed)
    harness.assert_close(actual[0], wanted[0])
    harness.assert_close(actual[3][:, :, :8], wanted[3])
    np.testing.assert_array_equal(feed["pk1"], before)


@pytest.mark.parametrize(
    "more",
    [
        [node("Add", "one one", "two"), node("Slice", "nv0 one wide_total two", "z")],
        [
            node("NonZero", "mask", "found"),
            node("Size", "found", "n"),
            node("CastLike", "n y", "f"),
            node("Add", "y f", "z"),
        ],
    ],
    ids=["a reader", "a later segment"],
)
def test_the_rest_of_the_model_sees_whole_caches(random, more):
    proto = two_layers(*more)
    Conversation(harness.session(proto, kv_cache="mirror"), random, proto=proto).steps(4, 1, 1)


def test_other_state_is_never_mirrored(random):
    """genai zeroes and restores the recurrent states of a hybrid model."""
    proto = two_layers(node("Add", "y state", "next"), node("Identity", "y", "z"))
    proto.graph.input.append(tensor("state", F32, [1, 1, 64]))
    proto.graph.output.append(tensor("next", F32))
    talk = Conversation(harness.session(proto, kv_cache="mirror"), random)
    state = np.zeros((1, 1, 64), F32)
    for restored in (0, 5, 0, 7):
        state[:] = restored
        y = run_in_place(talk.ours, talk.feed(1) | {"state": state}, CACHES | {"next": "state"})
        harness.assert_close(state, y + F32(restored))


def test_idle_mirrors_make_room_under_a_limit(random):
    ours = harness.session(two_layers(), kv_cache="mirror")
    talks = [Conversation(ours, random, capacity=1024, batch=16).steps(2, 1)]
    gc.collect()
    limit = mlx_ep.memory_stats().active + (22 << 20)  # one mirror takes 8 MiB
    ours = harness.session(two_layers(), kv_cache="mirror", memory_limit_bytes=limit)
    talks += [Conversation(ours, random, capacity=1024, batch=16).steps(2) for _ in range(4)]
    for talk in talks * 2:
        talk.step()
    with pytest.raises(Exception, match=r"GroupQueryAttention.*bytes are needed"):
        Conversation(ours, random, capacity=1024, batch=64).step()
    talks[-1].step()


def test_bad_lengths_write_nothing(sessions, random):
    talk = Conversation(sessions["mirror"], random).steps(4)
    for fill, message in [(2, "above total_sequence_length"), (0, "not in the cache")]:
        feed = {"x": normal(random, 1, 1, 128), "mask": np.full((1, 5), fill, I64), **talk.caches}
        with pytest.raises(Exception, match=f"GroupQueryAttention.*{message}"):
            run_in_place(talk.ours, feed, CACHES)
        assert np.isnan(talk.caches["pk0"][:, :, 4:]).all()
    talk.step()


@pytest.mark.skipif(not ON_GPU, reason="only a GPU replays")
@pytest.mark.parametrize("mode", MODES)
def test_a_growing_context_replays(sessions, random, mode):
    talk, counting = Conversation(sessions[mode], random).steps(3, 1, 1), harness.Counting()
    talk.steps(*[1] * 10)
    assert (counting.replays, counting.lowerings) == (10, 0)


def test_a_sliding_cache_replays_beside_a_whole_one(random):
    proto = two_layers()
    settings = {"sliding_window_cache": 1, "local_window_size": 40}
    proto.graph.node[5].attribute.extend(onnx.helper.make_attribute(*each) for each in settings.items())
    talk = Conversation(harness.session(proto, kv_cache="mirror"), random).steps(3, 1, 1)
    counting = harness.Counting()
    talk.steps(1, 1, 1)
    assert (counting.replays, counting.lowerings) == (3 * ON_GPU, 0)


@pytest.mark.parametrize("mode", MODES)
def test_pages(random, mode):
    feed, angles = paged_feed(random, [9, 9, 9], [20, 20, 20]), random.uniform(0, 6, (32, 4))
    inputs = "q k v kc vc bounds past table cos sin"
    nodes = [node("PagedAttention", inputs, "y nk nv", do_rotary=1, scale=0.25, **HEADS)]
    tables = {"cos": np.cos(angles).astype(F16), "sin": np.sin(angles).astype(F16)}
    proto = harness.model(nodes, [feed, paged_feed(random, [1], [0])], "y nk nv", tables)
    ours = harness.session(proto, **MODES[mode])
    feed["past"] = np.array([20, 7, 0], I32)
    for turn, counts in enumerate([[1, 1, 9], [1, 2, 0], [3, 1, 1], [1, 1, 1]]):
        if turn == 3:  # one sequence forks from another, by a copy of its blocks
            for name in ("kc", "vc"):
                feed[name][feed["table"][2]] = feed[name][feed["table"][1]]
            feed["past"][2] = feed["past"][1]
        fresh = paged_feed(random, counts, [0, 0, 0])
        feed |= {name: fresh[name] for name in ("q", "k", "v", "bounds")}
        wanted = paged_oracle(feed, angles)
        actual = run_in_place(ours, feed, {"nk": "kc", "nv": "vc"})
        for pair in zip([actual, feed["kc"], feed["vc"]], wanted, strict=True):
            harness.assert_close(*pair)
        feed["past"] += np.array(counts, I32)

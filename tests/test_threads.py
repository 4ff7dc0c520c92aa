"""One session under many threads, and results that the caller keeps."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import layers
import numpy as np
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import F16, F32, ON_GPU, Counting, check, lowered, model, node, normal, session


def test_eight_threads_share_a_session(random):
    feeds = [layers.tokens(random, 1 + i % 3, 5 + i % 7) for i in range(16)]
    proto = layers.encoder(random, feeds)
    alone, shared = session(proto), session(proto)
    expected = [alone.run(None, feed)[0].tobytes() for feed in feeds]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda feed: shared.run(None, feed)[0].tobytes(), feeds * 20)) == expected * 20


@pytest.mark.parametrize("enable_compile", [True, False])
def test_sessions_are_made_run_and_released_on_different_threads(random, enable_compile):
    feeds = [layers.tokens(random, 1 + i % 3, 5 + i % 7) for i in range(8)]
    proto = layers.encoder(random, feeds)

    def bits(ours):
        return [ours.run(None, feed)[0].tobytes() for feed in feeds * 3]

    expected = bits(session(proto, enable_compile=enable_compile))
    assert expected == expected[:8] * 3
    before = mlx_ep.memory_stats().active
    with ThreadPoolExecutor(8) as makers, ThreadPoolExecutor(8) as runners:
        made = [makers.submit(session, proto, enable_compile=enable_compile) for _ in range(12)]
        results = [runners.submit(lambda: bits(made.pop().result())) for _ in range(12)]
        assert [each.result() for each in results] == [expected] * 12
    assert mlx_ep.memory_stats().active <= before


def test_a_thousand_results_stay_right_and_outlive_their_session():
    base = np.arange(80_000, dtype=F32)
    ours = session(model([node("Add", "x x", "y")], [{"x": base}]))
    results = [ours.run(None, {"x": base + i})[0] for i in range(1000)]  # more than the pinned pool holds
    del ours
    assert mlx_ep.counters()["pinned_bytes"] <= 300 << 20
    for i, result in enumerate(results):
        assert np.array_equal(result, 2 * (base + i))


def test_a_session_frees_its_memory(random):
    feeds = [layers.tokens(random, 2, 9)]
    proto, counting = layers.encoder(random, feeds), Counting()
    ours = session(proto)
    ours.run(None, feeds[0])
    assert counting.device_bytes > 0
    del ours
    assert counting.device_bytes <= 0


@pytest.mark.parametrize("count", [70_000, 3_000_001, 9_000_000])
def test_large_transfers(random, count):
    check([node("Neg", "x", "y"), node("Abs", "x", "z")], [{"x": normal(random, count)}], "y z")


@pytest.mark.gpu
def test_a_product_and_a_sort_replay_as_one_graph(random):
    nodes = [node("MatMul", "x w", "p"), node("TopK", "p k", "best at"), node("Neg", "best", "y")]
    feeds = [{"x": random.integers(-2, 3, (64, 512)).astype(F16)} for _ in range(4)]
    constants = {"w": random.integers(-2, 3, (512, 512)).astype(F16), "k": np.array([5])}
    steps = lowered(model(nodes, feeds, constants=constants), feeds[0])
    assert all(f"step {kind}" in steps for kind in ("linear", "sort"))
    counting = Counting()
    check(nodes, feeds, constants=constants)
    assert counting.replays >= 4


@pytest.mark.skipif(not ON_GPU, reason="only a GPU records graphs")
def test_another_thread_may_wait_for_the_device_while_graphs_are_recorded(random):
    cuda, context, results, is_done = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), set(), threading.Event()
    nodes = [node("Softmax", f"x{i}", f"x{i + 1}") for i in range(200)]
    feeds = [{"x0": normal(random, rows, 8)} for rows in range(1, 30)]
    ours = session(model(nodes, feeds, "x200"))

    def wait_again_and_again():
        results.add(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
        results.add(cuda.cuCtxSetCurrent(context))
        while not is_done.is_set():
            results.add(cuda.cuCtxSynchronize())

    waiter, counting = threading.Thread(target=wait_again_and_again), Counting()
    waiter.start()
    try:
        for feed in feeds * 3:
            ours.run(None, feed)
    finally:
        is_done.set()
        waiter.join()
    assert results == {0} and counting.replays > 20

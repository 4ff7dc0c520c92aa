"""A process that lives long: forks, runs that are ended, and releases in any order."""

import gc
import itertools
import os
import signal
import subprocess
import threading
import time

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import DEVICE, F32, I64, graph, model, node, run_python, session, tensor
from stand_in import StandIn

FEED = {"x": np.arange(100_000, dtype=F32)}


def negation():
    return model([node("Neg", "x", "y")], [FEED])


def negates(ours):
    return np.array_equal(ours.run(None, FEED)[0], -FEED["x"])


def in_own_process(function, **variables):
    code = f"import test_lifetimes; kept = test_lifetimes.{function.__name__}()"
    done = run_python(code, ONNXRUNTIME_EP_MLX_DEVICE=DEVICE, **variables)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize("enable_compile", [True, False])
@pytest.mark.parametrize("trips", [10**7, 2**62], ids=["counted", "round the host"])
def test_terminate_stops_a_long_loop(trips, enable_compile):
    body = graph(
        [node("Cos", "v", "w"), node("Identity", "go", "again")],
        [tensor("i", I64, []), tensor("go", bool, []), tensor("v", F32)],
        [tensor("again", bool, []), tensor("w", F32)],
    )
    feed, options = {"n": np.array(1), **FEED}, ort.RunOptions()
    ours = session(model([node("Loop", "n _ x", "y", body=body)], [feed]), enable_compile=enable_compile)
    before = ours.run(None, feed, options)[0]
    threading.Timer(0.3, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate flag"):
        ours.run(None, feed | {"n": np.array(trips)}, options)
    np.testing.assert_array_equal(ours.run(None, feed)[0], before)


def in_child(function):
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            function()
            os._exit(0)
        except BaseException as error:
            os.write(2, repr(error).encode())
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def fork_while_running():
    held = {"session": session(negation())}
    held["result"] = held["session"].run(None, FEED)[0]
    busy, done = session(negation(), enable_compile=False), threading.Event()

    def keep_running():
        while not done.is_set():
            assert negates(busy)

    def child():
        for ours in (held["session"], busy):
            with pytest.raises(Exception, match=r"does not survive a fork.*'spawn'"):
                negates(ours)
        with pytest.raises(Exception, match=r"does not survive a fork.*'spawn'"):
            negates(session(negation(), enable_compile=False))
        assert not mlx_ep.gpu_active()
        assert np.array_equal(held["result"], -FEED["x"])
        held["result"][:] = 7
        held.clear()

    assert negates(busy)
    (thread := threading.Thread(target=keep_running)).start()
    try:
        for _ in range(5):
            in_child(child)
    finally:
        done.set()
        thread.join()
    assert np.array_equal(held["result"], -FEED["x"])
    assert negates(held["session"])


def test_the_child_of_a_fork_gets_errors():
    in_own_process(fork_while_running, PYTHONWARNINGS="ignore")


def fork_with_results():
    ours = session(negation())
    results = [ours.run(None, FEED)[0] for _ in range(4)]
    for i, each in enumerate(results):
        each[:] = i
    del results[1]

    def child():
        assert [set(each) for each in results] == [{0}, {2}, {3}]
        results[0][:] = 7
        results.clear()

    in_child(child)
    ours.run(None, FEED)[0][:] = 9
    assert [set(each) for each in results] == [{0}, {2}, {3}]


def test_a_fork_shares_no_results_in_pinned_memory(tmp_path):
    StandIn(tmp_path).run("import test_lifetimes; test_lifetimes.fork_with_results()")


def release_in_every_order():
    for order in itertools.permutations(["session", "binding", "value", "result"]):
        held = {"session": session(negation())}
        held["value"] = ort.OrtValue.ortvalue_from_numpy(FEED["x"], "gpu", 0, 0x106B)
        held["binding"] = held["session"].io_binding()
        held["binding"].bind_ortvalue_input("x", held["value"])
        held["binding"].bind_output("y")
        held["session"].run_with_iobinding(held["binding"])
        held["result"] = held["session"].run(None, FEED)[0]
        for name in order:
            (thread := threading.Thread(target=held.pop, args=(name,))).start()
            thread.join()
            assert np.array_equal(held.get("result", -FEED["x"]), -FEED["x"])
            assert "value" not in held or np.array_equal(held["value"].numpy(), FEED["x"])
    gc.collect()
    assert mlx_ep.memory_stats().active == 0


def test_any_order_of_release_on_any_thread():
    in_own_process(release_in_every_order, ONNXRUNTIME_EP_MLX_DEVICE_TENSORS=1)


def register_again():
    results = []
    for _ in range(3):
        results.append(session(negation()).run(None, FEED)[0])
        gc.collect()
        ort.unregister_execution_provider_library(mlx_ep.EP_NAME)
        assert mlx_ep.EP_NAME not in [each.ep_name for each in ort.get_ep_devices()]
    assert all(np.array_equal(each, -FEED["x"]) for each in results)
    return results


@pytest.mark.parametrize("device_tensors", [0, 1])
def test_unregistering_and_registering_again(device_tensors):
    in_own_process(register_again, ONNXRUNTIME_EP_MLX_DEVICE_TENSORS=device_tensors)


def exit_with_live_sessions():
    sessions = [session(negation(), enable_compile=each) for each in (True, False) * 2]
    assert all(map(negates, sessions))
    threading.Thread(target=lambda kept=sessions[2:]: time.sleep(100), daemon=True).start()
    return sessions


def test_exit_with_live_sessions():
    in_own_process(exit_with_live_sessions)


def outer_sum():
    feed = {"a": np.ones((2, 1), F32), "b": np.ones((1, 2), F32)}
    huge = {"a": np.ones((400_000, 1), F32), "b": np.ones((1, 400_000), F32)}
    nodes = [node("Add", "a b", "p"), node("CumSum", "p one", "c"), node("ReduceMax", "c one", "y")]
    return model(nodes, [feed, huge], constants={"one": np.array([1])}), feed, huge


@pytest.mark.parametrize("enable_compile", [True, False])
@pytest.mark.parametrize("limited", [True, False])
def test_a_run_that_needs_too_much_memory_fails_and_the_session_works(limited, enable_compile):
    proto, feed, huge = outer_sum()
    limit = mlx_ep.memory_stats().active + (32 << 20) if limited else None
    ours = session(proto, memory_limit_bytes=limit, enable_compile=enable_compile)
    for _ in range(2):
        with pytest.raises(Exception, match=r"bytes|memory"):
            ours.run(None, {name: x[:4000, :4000] for name, x in huge.items()} if limited else huge)
        assert ours.run(None, feed)[0].tolist() == [[4], [4]]


# Shows the library a file of ours as the container's limit.
CONTAINER = """
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
void *fopen(const char *path, const char *mode) {
  void *(*real)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
  return real(strcmp(path, "/sys/fs/cgroup/memory.max") ? path : getenv("STAND_IN_LIMIT"), mode);
}
"""


def outgrow_the_container():
    proto, _, huge = outer_sum()
    with pytest.raises(Exception, match="bytes"):
        session(proto, device="cpu").run(None, {name: x[:4000, :4000] for name, x in huge.items()})


def test_a_containers_limit_counts_as_the_memory_that_there_is(tmp_path):
    (tmp_path / "limit").write_text(f"{32 << 20}\n")
    command = ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "container.so"]
    subprocess.run(command, input=CONTAINER, text=True, check=True)
    in_own_process(
        outgrow_the_container, LD_PRELOAD=tmp_path / "container.so", STAND_IN_LIMIT=tmp_path / "limit"
    )

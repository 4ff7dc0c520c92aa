"""Other users of CUDA, in the same process or of the same folders."""

import ctypes
import threading

import numpy as np
import pytest
from harness import ON_GPU, check, node, normal
from stand_in import StandIn

NON_BLOCKING, CAPTURE_GLOBAL = 1, 0


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_another_thread_may_capture_a_stream_while_sessions_come_and_go(random):
    """In the mode of torch.cuda.graph, which forbids other threads to allocate."""
    cuda, results = ctypes.CDLL("libcuda.so.1"), []
    context, stream, graph = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    has_begun, may_end = threading.Event(), threading.Event()

    def capture():
        results.append(cuda.cuInit(0))
        results.append(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
        results.append(cuda.cuCtxSetCurrent(context))
        results.append(cuda.cuStreamCreate(ctypes.byref(stream), NON_BLOCKING))
        results.append(cuda.cuStreamBeginCapture_v2(stream, CAPTURE_GLOBAL))
        has_begun.set()
        may_end.wait()
        results.append(cuda.cuStreamEndCapture(stream, ctypes.byref(graph)))

    (thread := threading.Thread(target=capture)).start()
    has_begun.wait()
    try:
        feeds = [{"x": normal(random, rows, 8)} for rows in (3, 300_000)]
        check([node("Add", "x w", "y")], feeds, constants={"w": np.ones(8, np.float32)})
    finally:
        may_end.set()
        thread.join()
    assert set(results) == {0}


def test_a_cached_kernel_that_the_driver_refuses_is_compiled_again(tmp_path):
    """As when machines with different drivers share a home folder."""
    machine, code = (
        StandIn(tmp_path),
        "import onnxruntime_ep_mlx as m; print(m.gpu_active(), m.counters()['kernels_compiled'])",
    )
    assert [machine.run(code) for _ in range(2)] == ["True 1\n", "True 0\n"]
    assert machine.run(code, STAND_IN_FIRST_LOAD_RESULT=209) == "True 1\n"

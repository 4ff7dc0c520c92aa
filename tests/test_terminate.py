"""RunOptions.terminate ends its own run and no other, on whichever thread ONNX Runtime computes it."""

import queue
import threading
import time

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import DEVICE, F32, I64, graph, model, node, tensor

SHORT = {"n": np.array(2), "x": np.zeros(4, F32)}
ENDLESS = SHORT | {"n": np.array(2**62)}
SECONDS = 60
MODES = [ort.ExecutionMode.ORT_SEQUENTIAL, ort.ExecutionMode.ORT_PARALLEL]


def loop_session(mode):
    body = graph(
        [node("Cos", "v", "w"), node("Identity", "go", "again")],
        [tensor("i", I64, []), tensor("go", bool, []), tensor("v", F32)],
        [tensor("again", bool, []), tensor("w", F32)],
    )
    settings = ort.SessionOptions()
    settings.execution_mode, settings.log_severity_level = mode, 4
    settings.inter_op_num_threads = settings.intra_op_num_threads = 3
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    proto = model([node("Loop", "n _ x", "y", body=body)], [SHORT])
    ours = mlx_ep.InferenceSession(proto.SerializeToString(), settings, device=DEVICE)
    check_works(ours)
    return ours


def check_works(ours):
    np.testing.assert_allclose(ours.run(None, SHORT)[0], np.cos(1), rtol=1e-5)


def start(ours, options, outcomes):
    """On a daemon, so that a run which cannot be ended fails its test and holds up no other."""

    def run():
        try:
            outcomes.put(ours.run(None, ENDLESS, options))
        except Exception as error:
            outcomes.put(str(error))

    threading.Thread(target=run, daemon=True).start()


def start_async(ours, options, outcomes):
    ours.run_async(["y"], ENDLESS, lambda _, sink, error: sink.put(error), outcomes, options)


@pytest.mark.parametrize("begin", [start, start_async])
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
def test_of_two_runs_only_the_terminated_one_ends(mode, begin):
    ours, runs = loop_session(mode), [(ort.RunOptions(), queue.Queue()) for _ in range(2)]
    for options, outcomes in runs:
        begin(ours, options, outcomes)
        time.sleep(0.2)  # ONNX Runtime may queue the second behind the first
    for options, outcomes in runs:
        assert outcomes.empty()
        options.terminate = True
        assert "terminate flag" in outcomes.get(timeout=SECONDS)
        time.sleep(0.1)
    check_works(ours)


def test_a_run_can_be_ended_after_others_have_shared_its_options():
    ours, other = loop_session(MODES[0]), loop_session(MODES[1])
    options, outcomes = ort.RunOptions(), queue.Queue()
    start(ours, options, outcomes)
    time.sleep(0.2)
    for each in (ours, other):
        each.run(None, SHORT, options)
    options.terminate = True
    assert "terminate flag" in outcomes.get(timeout=SECONDS)

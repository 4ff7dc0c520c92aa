"""What a GPU holds takes none of the host's memory."""

from pathlib import Path

import onnxruntime_ep_mlx as mlx_ep
from stand_in import StandIn


def test_a_cpu_session_runs_beside_a_gpu_that_holds_more_than_the_host_has(tmp_path):
    """The stand-in's memory is never touched, and so costs nothing."""
    code = """
from harness import *
installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
feed = {"x": np.ones(1024, F32)}
nodes = [node("Expand", "x shape", "a"), node("CumSum", "a axis", "b"), node("ReduceSum", "b", "y")]
constants = {"shape": ints(installed // 3 // 4096, 1024), "axis": I64(1)}
held = [session(model(nodes, [feed], constants=constants)) for _ in range(4)]
for each in held:
    each.run(None, feed)
assert mlx_ep.counters()["device_bytes"] > installed
check([node("Softmax", "x", "a"), node("Softmax", "a", "y")], [feed], device="cpu")
"""
    driver = StandIn(tmp_path)
    (tmp_path / "onnxruntime_ep_mlx/cpu").symlink_to(Path(mlx_ep.library_path()).with_name("cpu"))
    driver.run(code)

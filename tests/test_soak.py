"""Memory stays flat over many shapes and many sessions. ORT_MLX_SOAK=N makes it N times as long."""

import os
from pathlib import Path

import layers
import numpy as np
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import DEVICE, ON_GPU, run_python, seeded, session

SLACK = 2 << 20
LENGTH = int(os.environ.get("ORT_MLX_SOAK", 1))


def held():
    """Bytes on the host and on the device, and how many files and threads the process has."""
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    device = mlx_ep.memory_stats().active + mlx_ep.counters()["pinned_bytes"]
    return np.array([resident, device, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))])


def stays_flat(step, count):
    for i in range(count + count // 4):
        if i == count // 4:
            before = held()
        step(i)
    after = held()
    print(before, after)
    assert np.all(after - before <= [SLACK, SLACK, 0, 0])


def small_encoder(random):
    return layers.encoder(random, [layers.tokens(random, n, n + 1) for n in (1, 2)], heads=1, size=16)


def many_shapes():
    random = seeded("shapes")
    # On a GPU the process grows once by 2 MB, later than a warm-up of 250 shapes.
    ours, count = session(small_encoder(random)), 1000 * max(LENGTH, 3 if ON_GPU else 1)
    shapes = random.permutation([(1 + i % 100, 1 + i // 100) for i in range(count + count // 4)])
    for _ in range(3):
        ours.run(None, layers.tokens(random, *shapes.max(0)))

    def step(i):
        feed = layers.tokens(random, *shapes[i])
        for _ in range(1 if i % 10 else 3):  # a GPU records what repeats
            ours.run(None, feed)

    stays_flat(step, count)


def many_sessions():
    random = seeded("sessions")
    proto, feed = small_encoder(random), layers.tokens(random, 2, 9)

    def step(i):
        ours = session(proto, enable_compile=ON_GPU or i % 2)
        for _ in range(3):
            ours.run(None, feed)

    stays_flat(step, 100 * LENGTH)


@pytest.mark.parametrize("name", ["many_shapes", "many_sessions"])
def test_memory_stays_flat(name):
    done = run_python(f"import test_soak; test_soak.{name}()", ONNXRUNTIME_EP_MLX_DEVICE=DEVICE)
    assert done.returncode == 0, done.stdout + done.stderr

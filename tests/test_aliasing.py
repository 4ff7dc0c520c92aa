"""Outputs that are bound to memory which the inputs also use, in any arrangement."""

import harness
import numpy as np
from harness import F32, model, node, normal, session

COUNT = 6


def test_outputs_may_overlap_any_inputs():
    random = harness.seeded("overlap")
    sizes = [16, 16, 32, 64, 16, 256]
    feed = {f"x{i}": np.zeros((size // 4, 4), F32) for i, size in enumerate(sizes)}
    nodes = [node("Transpose", f"x{i}", f"y{i}") for i in range(COUNT)]
    ours = session(model(nodes, [feed], " ".join(f"y{i}" for i in range(COUNT))))
    for _ in range(60):
        memory = normal(random, 512)
        before, binding, wanted = memory.copy(), ours.io_binding(), memory.copy()
        end = 0
        for i in random.permutation(COUNT):
            size, start = sizes[i], 16 * random.integers((512 - sizes[i]) // 16 + 1)
            end += 16 * random.integers(2) + size
            binding.bind_input(f"x{i}", "cpu", 0, F32, (size // 4, 4), memory[start:].ctypes.data)
            binding.bind_output(f"y{i}", "cpu", 0, F32, (4, size // 4), memory[end - size :].ctypes.data)
            wanted[end - size : end] = before[start : start + size].reshape(-1, 4).T.ravel()
        ours.run_with_iobinding(binding)
        np.testing.assert_array_equal(memory, wanted)

"""Plans leave their cache when they take too much memory."""

import numpy as np
from harness import F32, Counting, ints, model, node, session


def test_the_plan_that_was_used_longest_ago_makes_room():
    feeds = [{"x": np.ones(300, F32), "step": ints(step)} for step in range(1, 25)]
    nodes = [node("Slice", "x zero end zero step", "0")]
    nodes += [node("Sin", f"{i}", f"{i + 1}") for i in range(1500)]
    constants = {"zero": ints(0), "end": ints(300)}
    ours = session(model(nodes, feeds, "1500", constants), cache_limit_bytes=1 << 20)
    counting = Counting()
    for feed in feeds[1:]:
        for each in (feeds[0], feed):
            assert ours.run(None, each)[0].shape == each["x"][:: each["step"][0]].shape
    assert counting.lowerings == len(feeds)
    ours.run(None, feeds[1])
    assert counting.lowerings == len(feeds) + 1

"""Work that a GPU overlaps: slices of a batch with each other's copies, and independent branches."""

import layers
import numpy as np
import pytest
from harness import ON_GPU, Counting, assert_close, compare, ints, lowered, model, node, normal, session
from stand_in import StandIn

SLICED = "slices may take"
WIDTH = 1 << 17  # so that a few entries are worth slicing

APART = {
    "elementwise": [node("Sigmoid", "x", "a"), node("Mul", "a row", "y")],
    "softmax": [node("Softmax", "x", "y")],
    "through_a_transpose": [node("Transpose", "x", "a"), node("Abs", "a", "b"), node("Transpose", "b", "y")],
    "rows_reversed": [node("Slice", "x last first one last", "y")],
}
TANGLED = {
    "softmax_over_entries": [node("Softmax", "x", "y", axis=0)],
    "mean_of_entries": [node("ReduceMean", "x zero", "a"), node("Sub", "x a", "y")],
    "entries_reversed": [node("Slice", "x last first zero last", "y")],
    "running_sum": [node("CumSum", "x axis", "y")],
    "transposed_as_flat": [node("Shape", "x", "s"), node("Transpose", "x", "a"), node("Reshape", "a s", "y")],
    "times_the_size": [node("Shape", "x", "s", end=1), node("Cast", "s", "a", to=1), node("Mul", "x a", "y")],
}
CONSTANTS = {"zero": ints(0), "one": ints(1), "last": ints(-1), "first": ints(-(2**40)), "axis": np.int64(0)}


@pytest.mark.parametrize("name", [*APART, *TANGLED])
def test_a_large_batch_is_sliced_only_where_entries_stay_apart(name, random):
    feeds = [{"x": normal(random, entries, WIDTH), "row": normal(random, WIDTH)} for entries in (13, 3, 8)]
    proto = model({**APART, **TANGLED}[name], feeds, constants=CONSTANTS)
    compare(proto, feeds)
    assert (f"{SLICED} the first 1 steps and the last 1" in lowered(proto, feeds[0])) == (
        ON_GPU and name in APART
    )


def quantized_after_relu(random):
    feeds = [
        {"x": (random.integers(0, 16, (count, WIDTH)) * np.arange(18 - count, 18)[:, None]).astype("f")}
        for count in (8, 2)
    ]
    nodes = [
        node("Relu", "x", "a"),
        node("DynamicQuantizeLinear", "a", "q scale zero"),
        node("DequantizeLinear", "q scale zero", "y"),
    ]
    return model(nodes, feeds), feeds


def sums_of_rows(random, rows=300):
    """Unlike 300 rows, a quarter of them do not fill an H100, so that blocks share each row."""
    feeds = [{"x": random.integers(0, 9, (count, 1 << 14)).astype("f")} for count in (rows, 2)]
    return model([node("ReduceSum", "x one", "y")], feeds, constants=CONSTANTS), feeds


@pytest.mark.parametrize("case", [quantized_after_relu, sums_of_rows])
def test_a_large_batch_gives_what_slices_would_not(case, random):
    compare(*case(random))


def print_pieces():
    random = np.random.default_rng(0)
    for proto, feeds in quantized_after_relu(random), sums_of_rows(random), sums_of_rows(random, 1100):
        ours = session(proto)
        for _ in range(3):
            counted = Counting()
            ours.run(None, feeds[0])
        print(counted.replays)


def test_slices_share_no_dynamic_range_and_need_no_more_scratch_than_the_whole(tmp_path):
    assert StandIn(tmp_path).run("from test_overlap import *; print_pieces()").split() == ["1", "1", "4"]


def test_a_long_model_slices_its_first_and_last_steps(random):
    b = layers.Builder(random)
    x = skipped = b.op("Softmax", "x")  # from the first steps to the last
    shared = b.op("Softmax", "row")  # the same for all entries
    for depth in range(12):
        x = b.op("Softmax", b.op("Add", b.op("Mul", x, 3.0), shared))
        if depth == 9:
            x = b.op("Sub", x, b.op("ReduceMax", x, axes=[0]))  # between the two stages
    y = b.op("Add", b.op("Softmax", b.op("Mul", b.op("Add", x, shared), 1e3)), skipped)
    # An entry is no multiple of 16 bytes.
    feeds = [{"x": normal(random, count, 1021), "row": normal(random, 1021)} for count in (1001, 2, 2003)]
    proto = b.model(feeds, y)
    compare(proto, feeds)
    assert (f"{SLICED} the first 9 steps and the last 3" in lowered(proto, feeds[0])) == ON_GPU


def test_a_bad_index_in_any_slice_is_reported_and_the_session_goes_on(random):
    table = normal(random, 10, WIDTH)
    feeds = [{"i": random.integers(0, 10, count)} for count in (16, 2)]
    ours = session(model([node("Gather", "table i", "y")], feeds, constants={"table": table}))
    for bad in (0, 7, 15):
        with pytest.raises(Exception, match="found 10"):
            ours.run(None, {"i": np.where(np.arange(16) == bad, 10, 0)})
        assert_close(ours.run(None, feeds[0])[0], table[feeds[0]["i"]])


def test_a_result_may_overlap_a_large_argument(random):
    memory = normal(random, 24, WIDTH)
    x, y, expected = memory[:16], memory[8:], -memory[:16]
    ours = session(model([node("Neg", "x", "y")], [{"x": x}, {"x": x[:2]}]))
    binding = ours.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    ours.run_with_iobinding(binding)
    assert_close(y, expected)


@pytest.mark.parametrize("seed", range(1, 4))
def test_branches_side_by_side_give_the_results_of_one_after_another(seed):
    random = np.random.default_rng(seed)
    b = layers.Builder(random)
    values = [b.op("Softmax", b.op("Mul", "x", float(factor))) for factor in range(2, 7)]
    for _ in range(12):
        x = b.op("Add", *map(str, random.choice(values[-5:], 2)))
        for _ in range(random.integers(1, 5)):
            x = b.op("Softmax", b.op("Mul", x, 9.0), axis=1)
        values.append(x)
    feeds = [{"x": normal(random, rows, 8)} for rows in (300, 20000)]
    proto = model(b.nodes, feeds, " ".join(values[5:][::-2]), b.constants)
    ours = compare(proto, feeds, tolerance=1e-2)
    assert len({ours.run(None, feeds[1])[0].tobytes() for _ in range(4)}) == 1
    assert ("on track 1" in lowered(proto, feeds[0])) == ON_GPU

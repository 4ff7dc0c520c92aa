"""What of the CUDA back end runs without a GPU: planning, compiling kernels, and their cache."""

import re

import harness
import layers
import numpy as np
import pytest
from harness import lowered, model, node, normal
from stand_in import StandIn


@pytest.fixture
def driver(tmp_path):
    return StandIn(tmp_path)


def print_encoder(dtype="float32", depth=1):
    random = harness.seeded("encoder")
    feeds = [layers.tokens(random, 2, 9), layers.tokens(random, 3, 7)]
    print(lowered(layers.encoder(random, feeds, np.dtype(dtype).type, layers=depth), feeds[0]))


def print_other_kernels():
    feed = {"x": normal(harness.seeded("others"), 5, 5)}
    nodes = [node("Softmax", "x", "a"), node("MatMul", "a x", "b"), node("ReduceSum", "b", "y")]
    print(lowered(model(nodes, [feed]), feed))


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile(driver, architecture):
    code = "from test_cuda_planning import *\n"
    code += "print_encoder(); print_encoder('float16'); print_other_kernels()"
    steps = re.findall(r"^step ([a-z]+)", driver.run(code, STAND_IN_ARCHITECTURE=architecture), re.MULTILINE)
    layer = ["norm", "linear", "map", "attention", "linear", "norm", "linear", "linear", "norm"]
    assert steps == [*layer, *layer, "softmax", "matmul", "reduce"]


def test_float64_takes_our_kernels_even_without_enable_compile(driver):
    code = """
from harness import *
feed = {"x": np.ones((4, 4))}
print(lowered(model([node("Exp", "x", "y")], [feed]), feed, enable_compile=False))
"""
    assert re.findall(r"^step (\w+)", driver.run(code), re.MULTILINE) == ["map"]


def test_without_enable_compile_our_kernels_are_not_replayed(driver):
    code = """
from harness import *
feed = {"x": np.ones((4, 4))}
for enable_compile in (True, False):
    ours = session(model([node("Exp", "x", "y")], [feed]), enable_compile=enable_compile)
    counted = Counting()
    for _ in range(4):
        ours.run(None, feed)
    print(counted.replays)
"""
    assert driver.run(code).split() == ["3", "0"]

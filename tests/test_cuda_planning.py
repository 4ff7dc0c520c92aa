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


def test_every_tiling_of_an_integer_layer_compiles(driver):
    code = """
from harness import *
feeds = [dict(x=np.ones((rows, 272), np.uint8)) for rows in (1, 300, 1500, 4099)]
w = np.ones((272, 200), np.int8)
print(lowered(model([node("MatMulInteger", "x w", "y")], feeds, constants=dict(w=w)), feeds[0]))
"""
    assert re.findall(r"^step (\w+)", driver.run(code), re.MULTILINE) == ["linear_hopper"]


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


@pytest.mark.parametrize(
    ("change", "is_paired"),
    [
        ("", True),
        ("w[:, ::2] = 0", False),
        ("w[3, :100] = 0", False),
        ("w[5] *= 1e-7", False),
        ("w[3, 3] = np.inf", False),
        ("nodes.append(node('Gather', 'w i', 'z'))", False),
        ("options['precision'] = 'tf32'", False),
    ],
)
def test_only_even_weights_of_products_are_paired_and_none_are_held_twice(driver, change, is_paired):
    code = f"""
from harness import *
w, feed = normal(seeded("pairs"), 1024, 1024), dict(x=np.ones((2, 1024), F32), i=ints(0))
nodes, options = [node("Gemm", "x w", "y", transB=1)], dict()
{change}
ours = session(model(nodes, [feed], " ".join(each.output[0] for each in nodes), dict(w=w)), **options)
counted = Counting()
ours.run(None, feed)
assert counted.device_bytes < w.nbytes
"""
    driver.run(code)
    sources = b"".join(path.read_bytes() for path in (driver.folder / "cache/kernels").iterdir())
    assert (b"#define PAIRED 1" in sources) == is_paired

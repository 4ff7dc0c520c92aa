"""Declining with a reason, `explain`, and the table of operators."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime_ep_mlx as mlx_ep
import operator_table
import pytest
from harness import DEVICE, F32, ON_GPU, check, model, node
from stand_in import StandIn

import onnx

FEEDS = [{"x": np.ones((n, 8), F32)} for n in (2, 3)]
SOURCES = Path(__file__).parents[1] / "src"
needs_checkout = pytest.mark.skipif(not SOURCES.exists(), reason="needs the repository")
# ONNX Runtime loads these opsets.
OLDEST_OPSET, NEWEST_OPSET = 7, 28
LEFT_OUT = {"Constant", "ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"}


def explained(nodes, outputs="y", **options):
    return mlx_ep.explain(model(nodes, FEEDS, outputs).SerializeToString(), **{"device": DEVICE, **options})


def test_a_whole_model():
    found = explained([node("Sigmoid", "x", "a"), node("Softmax", "a", "y")])
    assert (found.partitions, found.claimed, found.declined, found.error) == (1, 2, [], None)
    assert bool(found.kernels) == ON_GPU


def test_each_declined_node_has_its_reason():
    nodes = [node("Neg", "x", "a"), node("Cast", "a", "t", to=8, name='to "text"')]
    nodes += [node("StringConcat", "t t", "u"), node("Cast", "u", "b", to=1), node("Abs", "b", "y")]
    found = explained(nodes)
    assert (found.partitions, found.claimed) == (2, 2)
    assert found.declined == [
        ('to "text"', "Cast", "output 0 holds string"),
        ("u", "StringConcat", "the operator is not implemented"),
        ("b", "Cast", "input 0 holds string"),
    ]


def test_an_unknown_attribute_leaves_the_node_to_the_cpu():
    nodes = [node("Sigmoid", "x", "y")]
    nodes[0].attribute.append(onnx.helper.make_attribute("__novelty", 1))  # ONNX's checker lets these pass
    assert explained(nodes).declined == [("y", "Sigmoid", "attribute __novelty is unknown")]
    check(nodes, FEEDS, fallback=True)


@needs_checkout
def test_a_switch_that_is_neither_on_nor_off_leaves_the_node_to_the_cpu():
    proto = model([node("ReduceMax", "x", "y", keepdims=2)], [{"x": np.ones(2, F32)}])
    (declined,) = mlx_ep.explain(proto.SerializeToString(), device=DEVICE).declined
    assert declined.reason == "attribute keepdims is neither 0 nor 1"


@needs_checkout
def test_a_newer_version_input_or_attribute_is_declined(tmp_path):
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx/families.def").write_text("FAMILY(sample)\n")
    files = [
        SOURCES / f"{name}.c"
        for name in ["onnx/registry", "onnx/lowering", "base/arena", "base/status", "base/dtype"]
    ]
    flags = ["-D_GNU_SOURCE", "-ffunction-sections", "-Wl,--gc-sections", "-I", SOURCES, "-I", tmp_path]
    program = tmp_path / "declining"
    subprocess.run(
        ["cc", *flags, Path(__file__).with_name("declining.c"), *files, "-lm", "-o", program], check=True
    )
    assert subprocess.check_output(program, text=True).splitlines() == [
        "claimed",
        "version 22 of the operator is not implemented",
        "input 1 is unknown",
        "attribute novelty is unknown",
    ]


def test_the_nodes_of_an_inlined_function_count():
    proto = model([node("Twice", "x", "y", domain="local")], FEEDS)
    body = [node("Neg", "a", "h"), node("Sigmoid", "h", "b")]
    proto.functions.append(
        onnx.helper.make_function("local", "Twice", ["a"], ["b"], body, proto.opset_import[:1])
    )
    proto.opset_import.append(onnx.helper.make_opsetid("local", 1))
    found = mlx_ep.explain(proto.SerializeToString(), device=DEVICE)
    assert (found.partitions, found.claimed, found.declined) == (1, 2, [])


def test_a_policy_that_claims_nothing_is_the_reason():
    assert explained([node("Neg", "x", "y")], device="off").declined == [("y", "Neg", "device is off")]
    if not mlx_ep.status("auto").gpu_active:
        assert "device=cpu" in explained([node("Neg", "x", "y")], device="auto").declined[0].reason


def test_a_model_that_no_provider_can_run_is_still_explained():
    nodes = [node("Cast", "x", "h", to=16), node("Det", "h", "s"), node("Cast", "s", "y", to=1)]
    nodes[1].attribute.append(onnx.helper.make_attribute("__novelty", 1))
    found = mlx_ep.explain(
        model(nodes, [{"x": np.eye(2, dtype=F32)}], opset=22).SerializeToString(), device=DEVICE
    )
    assert [each.operator for each in found.declined] == ["Det"]
    assert "Could not find an implementation" in found.error
    with pytest.raises(Exception, match="INVALID_PROTOBUF"):
        mlx_ep.explain(b"no model", device=DEVICE)


def test_threads_get_their_own_explanations():
    def claimed(count):
        return explained(
            [node("Sigmoid", "x" + "y" * i, "x" + "y" * (i + 1)) for i in range(count)], "x" + "y" * count
        ).claimed

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(claimed, range(1, 13))) == list(range(1, 13))


def print_kernels():
    print(json.dumps(explained([node("Neg", "x", "a"), node("Softmax", "a", "y", name="last")]).kernels))


def test_kernels_are_listed_on_a_gpu(tmp_path):
    printed = StandIn(tmp_path).run("import test_explain; test_explain.print_kernels()")
    assert json.loads(printed) == [["softmax", "node 'last' (Softmax)"]]


def test_every_standard_operator_is_covered_in_every_version():
    schemas = [each for each in onnx.defs.get_all_schemas_with_history() if not each.domain]
    oldest = {
        each.name: each.since_version
        for each in sorted(schemas, key=lambda each: each.since_version)
        if each.since_version <= OLDEST_OPSET
    }
    covered = operator_table.versions()
    missing = [
        (each.name, each.since_version)
        for each in schemas
        if oldest.get(each.name, 0) <= each.since_version <= NEWEST_OPSET
        and not (each.deprecated or each.name in LEFT_OUT or each.since_version in covered["", each.name])
    ]
    assert not missing


@needs_checkout
def test_the_table_of_operators_is_current():
    assert operator_table.PAGE.read_text() == operator_table.page(), "run python tests/operator_table.py"

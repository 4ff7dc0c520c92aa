"""The ONNX backend node tests, with fallback off. The first run generates them, which takes a while."""

import functools
import re

import harness
import ml_dtypes
import numpy as np
import onnxruntime_ep_mlx as mlx_ep
import pytest
from node_cases import NodeCases
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as Unimplemented
from spoiling import spoiled, with_open_shapes

import onnx

# Their expected values come from numpy's generator, so only shapes and types can be compared.
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")

# ONNX leaves the cast of a float that an integer cannot hold undefined, and what these cases expect
# there changes with the version of ml_dtypes. The elements that fit are compared.
NARROWING = re.compile(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]")

# The expected divisor counts cells beyond the padding, so the CPU provider is the oracle.
WRONG_EXPECTATION = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"

# The expected values hold more rounding error than the case's tolerance allows for. These are atol.
LOOSER = {
    "test_dft_inverse": 1e-5,  # float32 noise where the true value is 0
    "test_dft_inverse_opset19": 1e-5,
    "test_attention_4d_causal_fp16_expanded": 5e-4,  # each node is rounded to float16; we keep float32
}

# Cases that we do not pass, by a pattern for the whole name.
EXCEPTIONS = {
    r"test_image_decoder_.*": "ImageDecoder is left to the CPU provider",
    r"test_ai_onnx_ml_tree_ensemble_.*": "tree ensembles are left to the CPU provider",
}
if np.lib.NumpyVersion(onnx.__version__) < "1.24.0":  # which corrected these
    EXCEPTIONS |= {
        r"test_resize_downsample_scales_(cubic|linear)_align_corners": "it divides by a fractional size",
        r"test_maxunpool_export_with_output_shape": "its indices do not count in output_shape",
    }


@functools.cache
def cases(config):
    return NodeCases(config.cache.mkdir("onnx-node-cases"))


def marks(name):
    reasons = [reason for pattern, reason in EXCEPTIONS.items() if re.fullmatch(pattern, name)]
    return [pytest.mark.xfail(reason=reason, strict=True) for reason in reasons]


def pytest_generate_tests(metafunc):
    if "name" not in metafunc.fixturenames:
        return
    names = cases(metafunc.config).names()
    assert len(names) > 1000, "the rules leave out too much"
    metafunc.parametrize("name", [pytest.param(name, marks=marks(name), id=name[5:]) for name in names])


def assert_matches(actual, wanted, case):
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
    if RANDOM.match(case.name):
        return
    if NARROWING.match(case.name):
        source, limits = case.data_sets[0][0][0], ml_dtypes.iinfo(wanted.dtype)
        fits = (limits.min <= source) & (source <= limits.max)
        actual, wanted = actual[fits], wanted[fits]
    if "float" not in wanted.dtype.name:
        np.testing.assert_array_equal(actual, wanted)
        return
    # As in ONNX's own runner, bfloat16 may be off by two units in the last place.
    rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(
        actual.astype(np.float64), wanted.astype(np.float64), rtol, LOOSER.get(case.name, case.atol)
    )


def test_node(name, pytestconfig):
    case = cases(pytestconfig).load(name)
    ours = harness.session(case.model)
    for inputs, outputs in case.data_sets:
        feed = dict(zip([each.name for each in case.model.graph.input], inputs, strict=True))
        only_tensors = all(each.type.HasField("tensor_type") for each in case.model.graph.input)
        results = harness.run_any(ours, feed) if only_tensors else ours.run(None, feed)
        expected = harness.reference(case.model).run(None, feed) if name == WRONG_EXPECTATION else outputs
        for actual, wanted in zip(results, expected, strict=True):
            assert_matches(actual, wanted, case)


@pytest.mark.skipif(harness.ON_GPU, reason="each spoiled shape would compile kernels of its own")
def test_spoiled_inputs_give_a_result_or_an_error_and_leave_the_session_whole(pytestconfig):
    refused = 0
    for name in cases(pytestconfig).names():
        case, random = cases(pytestconfig).load(name), harness.seeded(name)
        graph, inputs = case.model.graph, case.data_sets[0][0]
        plain = inputs and all(each.type.HasField("tensor_type") for each in graph.input)
        if not plain or marks(name) or "expanded" in name or RANDOM.match(name):
            continue
        limit = mlx_ep.memory_stats().active + (256 << 20)
        ours = harness.session(with_open_shapes(case.model), memory_limit_bytes=limit)
        feed = dict(zip([each.name for each in graph.input], inputs, strict=True))
        before = [each.tobytes() for each in harness.run_any(ours, feed)]
        for victim in random.choice(list(feed), 2).tolist():
            try:
                harness.run_any(ours, feed | {victim: spoiled(random, feed[victim])})
            except (Fail, InvalidArgument, Unimplemented) as error:
                assert "MLX:" not in str(error), f"{name} passed bad input on"
                refused += 1
        assert [each.tobytes() for each in harness.run_any(ours, feed)] == before, name
    assert refused > 100

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "ONNXRUNTIME_EP_MLX_CACHE_DIR" in os.environ:  # the unfused tests compile many of MLX's kernels
    os.environ.setdefault("MLX_PTX_CACHE_DIR", os.environ["ONNXRUNTIME_EP_MLX_CACHE_DIR"] + "/mlx-0.32.5")

import pytest

pytest.register_assert_rewrite("harness")

import harness  # noqa: E402

import metal  # noqa: E402

if os.environ.get("ONNXRUNTIME_EP_MLX_TEST_CAPABILITIES") == "metal":
    os.environ["ONNXRUNTIME_EP_MLX_TEST_METAL_EMULATOR"] = metal.emulator()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not harness.ON_GPU:
            item.add_marker(pytest.mark.skip(reason="set ONNXRUNTIME_EP_MLX_DEVICE=gpu to test on a GPU"))


@pytest.fixture
def random(request):
    """A generator seeded by the test's name."""
    return harness.seeded(request.node.name)

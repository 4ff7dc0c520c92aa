"""Whatever state the kernel cache is in, it costs only time."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from stand_in import StandIn

KERNELS = 3  # the probe, the transfer and the model's
CODE = """
from harness import *
feed = {"x": np.ones(4, F32)}
session(model([node("Neg", "x", "y")], [feed])).run(None, feed)
print(mlx_ep.counters()["kernels_compiled"])
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("driver"))


def compiled(driver, folder):
    return int(driver.run(CODE, ONNXRUNTIME_EP_MLX_CACHE_DIR=folder))


def test_writers_at_once_and_then_damage(driver, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert max(pool.map(compiled, [driver] * 3, [tmp_path] * 3)) > 0
    assert compiled(driver, tmp_path) == 0
    flipped, cut, stale = (tmp_path / "kernels").iterdir()
    stale.write_bytes(flipped.read_bytes())
    flipped.write_bytes(flipped.read_bytes()[:-9] + b"damaged!!")
    cut.write_bytes(cut.read_bytes()[:100])
    assert [compiled(driver, tmp_path), compiled(driver, tmp_path)] == [KERNELS, 0]


def test_what_another_user_could_have_written_is_not_run(driver, tmp_path):
    compiled(driver, tmp_path)
    entry = next((tmp_path / "kernels").iterdir())
    entry.chmod(0o666)
    assert compiled(driver, tmp_path) == 1
    entry.parent.chmod(0o777)
    assert compiled(driver, tmp_path) == KERNELS


def test_a_folder_that_cannot_be_made(driver):
    assert compiled(driver, "/dev/null/cache") == KERNELS


def test_only_old_entries_are_pruned(driver, tmp_path):
    (tmp_path / "kernels").mkdir(0o700)
    entry, foreign = tmp_path / "kernels" / ("a" * 16), tmp_path / "kernels/notes.txt"
    for path in (entry, foreign):
        path.touch()
        os.truncate(path, 300 << 20)
        os.utime(path, (1, 1))
    compiled(driver, tmp_path)
    assert (entry.exists(), foreign.exists()) == (False, True)

"""all-MiniLM-L6-v2 with its real weights."""

import json

import pytest
from harness import DEVICE, compare, partitions, run_python
from onnxruntime_ep_mlx.cli import demo

pytestmark = pytest.mark.download


@pytest.mark.parametrize("enable_compile", [True, False])
def test_real_sentences(enable_compile):
    model, tokenizer = demo.download()
    long = " ".join(demo.SENTENCES)
    batches = [
        [demo.QUERY],
        demo.SENTENCES,
        ["Hi"],
        [long, "Short.", long * 2],
        demo.SENTENCES * 3,
        [long * 8],
    ]
    feeds = [demo.encode(tokenizer, texts) for texts in batches]
    assert partitions(compare(model, feeds, 1e-4, optimize=True, enable_compile=enable_compile)) == 1


def test_demo():
    code = "import sys; from onnxruntime_ep_mlx.cli import main; sys.exit(main(['demo', '--json']))"
    done = run_python(code, ONNXRUNTIME_EP_MLX_DEVICE=DEVICE)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["matches"]
    assert report["ranking"][-1][1] in demo.SENTENCES[1::2]

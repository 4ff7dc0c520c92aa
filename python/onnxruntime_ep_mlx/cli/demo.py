"""`ort-mlx demo`: ranks sentences with MiniLM, and checks the result against the CPU provider."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from .. import InferenceSession, status
from .._session import CPU, runtime
from . import common

MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY = "How can I make my model run faster?"
SENTENCES = [
    "A GPU speeds up neural network inference.",
    "The recipe calls for two eggs and a cup of flour.",
    "Fusing kernels cuts the latency of each prediction.",
    "The train to Lisbon leaves at noon.",
    "She trained for months to run a faster marathon.",
]
TOLERANCE = 1e-4


def add_command(commands: Any) -> None:
    parser = common.add_parser(commands, "demo", "rank sentences with MiniLM, and check the result")
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.set_defaults(run=run)


def download() -> tuple[str, str]:
    """The paths of the model and its tokenizer. The hub's client shows a progress bar."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODEL, "onnx/model.onnx"), hf_hub_download(MODEL, "tokenizer.json")


def encode(tokenizer_path: str, texts: Sequence[str]) -> dict[str, Any]:
    import numpy as np
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(tokenizer_path)
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0
        tokenizer = tokenizer.compile()
    encodings = [tokenizer.encode(text) for text in texts]
    rows = [list(each.ids)[: sum(each.attention_mask)] for each in encodings]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    mask = np.zeros_like(ids)
    for i, row in enumerate(rows):
        ids[i, : len(row)], mask[i, : len(row)] = row, 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def timed_run(session: Any, feeds: dict[str, Any]) -> tuple[Any, float]:
    """The first output, and the median time in milliseconds."""
    return session.run(None, feeds)[0], common.median_ms(session, feeds, 10)


def run(options: argparse.Namespace) -> int:
    import numpy as np

    model, tokenizer = download()
    feeds = encode(tokenizer, [options.query, *SENTENCES])
    found = status()
    settings = runtime().SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    states, ours = timed_run(InferenceSession(model, settings, **common.options_that_compute(options)), feeds)
    expected, theirs = timed_run(runtime().InferenceSession(model, providers=[CPU]), feeds)
    error = float(np.abs(states - expected).max())

    vectors = (states * feeds["attention_mask"][..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    ranking = sorted(zip((vectors[1:] @ vectors[0]).tolist(), SENTENCES, strict=True), reverse=True)
    matches = error <= TOLERANCE
    if options.json:
        report = {"device": found.device_name, "ms": ours, "cpu_provider_ms": theirs, "error": error}
        print(json.dumps({**report, "matches": matches, "ranking": ranking}))
    else:
        print(f"{options.query}\n")
        print(*(f"  {score:5.2f}  {sentence}" for score, sentence in ranking), sep="\n")
        print(f"\nMLX on {found.device_name}: {ours:.2f} ms. ONNX Runtime's CPU provider: {theirs:.2f} ms.")
        print(f"The results {'match' if matches else 'DIFFER'}: the largest difference is {error:.1e}.")
        print("Next, for a model of your own: ort-mlx explain MODEL" if matches else "Next: ort-mlx doctor")
    return 0 if matches else 1

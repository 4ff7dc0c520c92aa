"""A small Qwen3.5 as onnxruntime-genai's builder exports it, against transformers.

Each test feeds two sequences: a prompt, a second piece of it, and then single tokens.
"""

import os
from pathlib import Path

import harness
import numpy as np
import pytest
from harness import F16, F32, I32

import metal
import onnx

PIECES = (70, 13, 4, 1, 1, 1)


@pytest.fixture(params=metal.PATHS)
def options(request, monkeypatch):
    return metal.path_options(request.param, monkeypatch)


def exported(name):
    """The model's path, the tokens, and the logits of transformers."""
    folder = Path(os.environ.get("ORT_MLX_MODELS", ""), "hybrid", name)
    if not folder.is_dir():
        pytest.skip("run tests/export_hybrid_models.py FOLDER, and set ORT_MLX_MODELS=FOLDER")
    with np.load(folder / "reference.npz") as reference:
        return folder / "model.onnx", reference["tokens"], reference["logits"]


def whole(path, options):
    ours = harness.session(path, optimize=True, **options)
    assert harness.partitions(ours) == 1
    return ours


class Decoder:
    """Hands each step's states to the next."""

    def __init__(self, session, **sizes):
        self.session, self.states = session, {}
        for each in session.get_inputs():
            if each.name.startswith(("past.", "past_key_values.")):
                shape = [{"batch_size": 2, **sizes}.get(size, size) for size in each.shape]
                self.states[each.name] = np.zeros(shape, F16 if "float16" in each.type else F32)

    def step(self, **feed):
        presents = ["present." + name.split(".", 1)[1] for name in self.states]
        logits, *states = self.session.run(["logits", *presents], feed | self.states)
        self.states = dict(zip(self.states, states, strict=True))
        return logits.astype(F32)


def dense_logits(session, tokens):
    decoder, logits = Decoder(session, past_sequence_length=0, kv_cache_dim=64), []
    for count, end in zip(PIECES, np.cumsum(PIECES), strict=True):
        feed = {"input_ids": tokens[:, end - count : end], "attention_mask": np.ones_like(tokens[:, :end])}
        logits.append(decoder.step(**feed, position_ids=np.tile(np.arange(end - count, end), (3, 2, 1))))
    return np.concatenate(logits, 1)


def assert_near(actual, wanted, tolerance):
    print(f"the largest logit is {np.abs(wanted).max():.2}, and the error {np.abs(actual - wanted).max():.2}")
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "tolerance"), [("linear-attention", 2e-3), ("moe", 2e-3), ("gated-delta-net", 5e-2)]
)
def test_an_export_is_one_partition_and_matches_transformers(options, name, tolerance):
    path, tokens, wanted = exported(name)
    assert_near(dense_logits(whole(path, options), tokens), wanted, tolerance)


def test_the_paged_export_with_sequences_at_different_places(options):
    path, tokens, wanted = exported("paged")
    decoder = Decoder(whole(path, options), num_blocks=3, block_size=256)
    past, actual = np.zeros(2, I32), np.zeros_like(wanted)
    for counts in [(70, 5), (1, 66), (17, 17), (1, 1), (1, 1)]:
        owners = np.repeat([0, 1], counts)
        places = np.concatenate([start + np.arange(n) for start, n in zip(past, counts, strict=True)])
        actual[owners, places] = decoder.step(
            input_ids=tokens[owners, places],
            position_ids=np.tile(places, (3, 1)),
            block_table=np.array([[2], [0]], I32),
            cumulative_sequence_lengths=np.cumsum([0, *counts], dtype=I32),
            past_sequence_lengths=past,
            attention_metadata=np.array([max(counts), max(past + counts), 0], I32),
        )
        past = (past + counts).astype(I32)
    assert_near(actual, wanted, 5e-2)


@pytest.mark.parametrize("name", ["linear-attention", "qmoe"])
def test_an_export_matches_the_cpu_provider(options, name):
    """In one run, as that provider takes no batch of several tokens after a past."""
    path, tokens, _ = exported(name)
    proto = onnx.load(path)
    for attribute in (each for node in proto.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    feed["position_ids"] = np.tile(np.arange(tokens.shape[1]), (3, 2, 1))
    wanted = Decoder(harness.reference(proto), past_sequence_length=0, kv_cache_dim=64).step(**feed)
    assert_near(dense_logits(whole(path, options), tokens), wanted, 2e-4)

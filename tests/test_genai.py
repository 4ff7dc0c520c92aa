"""Language models through onnxruntime-genai: a tiny drawn one, and exports of SmolLM2."""

import json
import os
import subprocess
import sys
from pathlib import Path

import harness
import numpy as np
import onnxruntime_ep_mlx as mlx_ep
import pytest
from harness import DEVICE, F32, I32, I64, MICROSOFT, ints, node, normal, tensor
from onnxruntime_ep_mlx import _genai

import onnx

og = pytest.importorskip("onnxruntime_genai")

PROMPT = [5, 9, 33, 17, 4]


def tiny_decoder(random):
    """One layer in the form that genai's builder writes."""

    def product(x, name, depth, width):
        constants[name + "w"] = random.integers(0, 256, (width, depth // 32, 16), np.uint8)
        constants[name + "s"] = normal(random, width, depth // 32, scale=0.04)
        return node(
            "MatMulNBits", f"{x} {name}w {name}s", name, domain=MICROSOFT, K=depth, N=width, block_size=32
        )

    constants = {"table": normal(random, 64, 64), "one": ints(1), "axis": I64(1)}
    constants |= {"cos": normal(random, 128, 8), "sin": normal(random, 128, 8)}
    heads = {"domain": MICROSOFT, "num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    nodes = [
        node("ReduceSum", "attention_mask one", "lengths", keepdims=0),
        node("Sub", "lengths one", "wide_last"),
        node("Cast", "wide_last", "last", to=onnx.TensorProto.INT32),
        node("Shape", "attention_mask", "shape"),
        node("Gather", "shape axis", "wide_total"),
        node("Cast", "wide_total", "total", to=onnx.TensorProto.INT32),
        node("Gather", "table input_ids", "x"),
        product("x", "qkv", 64, 128),
        node("GroupQueryAttention", "qkv _ _ pk0 pv0 last total cos sin", "mixed nk0 nv0", **heads),
        product("mixed", "logits", 64, 64),
    ]
    inputs = [tensor("input_ids", I64, ["batch", "new"]), tensor("attention_mask", I64, ["batch", "total"])]
    inputs += [tensor(name, F32, ["batch", 2, "past", 16]) for name in ("pk0", "pv0")]
    outputs = [tensor("logits", F32, ["batch", "new", 64])]
    outputs += [tensor(name, F32, ["batch", 2, "total", 16]) for name in ("nk0", "nv0")]
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(MICROSOFT, 1)]
    return onnx.helper.make_model(
        harness.graph(nodes, inputs, outputs, constants), opset_imports=opsets, ir_version=10
    )


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model")
    onnx.save(tiny_decoder(harness.seeded("tiny")), folder / "model.onnx")
    decoder = {
        "session_options": {"provider_options": [{"cuda": {"enable_cuda_graph": "0"}}]},
        "filename": "model.onnx",
        **{"head_size": 16, "hidden_size": 64, "num_hidden_layers": 1},
        **{"num_attention_heads": 4, "num_key_value_heads": 2},
        "inputs": {"past_key_names": "pk%d", "past_value_names": "pv%d"},
        "outputs": {"present_key_names": "nk%d", "present_value_names": "nv%d"},
    }
    model = {"type": "llama", "context_length": 128, "vocab_size": 64, "decoder": decoder}
    model |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    search = {"max_length": 128, "past_present_share_buffer": True}
    (folder / "genai_config.json").write_text(json.dumps({"model": model, "search": search}))
    return folder


def start(model, prompt, **search):
    settings = og.GeneratorParams(model)
    settings.set_search_options(**search)
    generator = og.Generator(model, settings)
    generator.append_tokens(prompt)
    return generator


def forced(generator, tokens):
    """The logits before and after each of the tokens."""
    logits = [generator.get_logits().copy()]
    for token in tokens:
        generator.append_tokens([token])
        logits.append(generator.get_logits().copy())
    return np.concatenate(logits).astype(F32)


@pytest.mark.parametrize("shares", [False, True])
def test_a_growing_context(tiny, shares):
    ours, theirs = (mlx_ep.genai_model(tiny, device=device) for device in (DEVICE, "off"))
    counting, tokens = harness.Counting(), [3 + n % 61 for n in range(100)]
    actual = forced(start(ours, PROMPT, past_present_share_buffer=shares), tokens)
    harness.assert_close(actual, forced(start(theirs, PROMPT), tokens), 1e-3)
    assert 1 <= counting.lowerings <= 4


@pytest.mark.parametrize("shares", [False, True])
def test_rewinding_beside_another_generator(tiny, shares):
    ours, theirs = (
        mlx_ep.genai_model(tiny / "model.onnx", device=DEVICE),
        mlx_ep.genai_model(tiny, device="off"),
    )
    first, second = (start(ours, prompt, past_present_share_buffer=shares) for prompt in (PROMPT, [7, 8]))
    forced(first, [10, 11, 12])
    harness.assert_close(forced(second, [20]), forced(start(theirs, [7, 8]), [20]), 1e-3)
    first.rewind_to(4)
    first.append_tokens([40, 41])
    harness.assert_close(forced(first, [42]), forced(start(theirs, [*PROMPT[:4], 40, 41]), [42]), 1e-3)


def test_generators_one_after_another(tiny):
    """Each is likely to get the memory of the one before."""
    ours, theirs = (mlx_ep.genai_model(tiny, device=device) for device in (DEVICE, "off"))
    for prompt in (PROMPT, [7, 8], PROMPT[::-1]):
        harness.assert_close(*(forced(start(model, prompt), [20, 21]) for model in (ours, theirs)), 1e-3)


def test_a_token_that_genai_skips_is_an_error(tiny):
    generator = start(mlx_ep.genai_model(tiny, device=DEVICE), PROMPT, min_length=20)
    generator.generate_next_token()
    with pytest.raises(RuntimeError, match=r"skip row 5.*get_logits"):
        generator.append_tokens([7, 8])


def test_a_huge_context_is_not_allocated_at_once(tiny, tmp_path):
    config = json.loads((tiny / "genai_config.json").read_text())
    config["model"]["context_length"] = config["search"]["max_length"] = 1 << 20
    config["model"]["decoder"]["num_hidden_layers"] = 1 << 20
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    assert _genai._cache_settings(tmp_path) == {"search": {"past_present_share_buffer": False}}
    assert _genai._cache_settings(tiny) == {}


@pytest.mark.parametrize(("limit", "shares"), [("max\n", True), ("1000000\n", True), ("60000\n", False)])
def test_a_shared_cache_must_fit_the_container(tiny, tmp_path, monkeypatch, limit, shares):
    monkeypatch.setattr(_genai, "CONTAINER_LIMIT", tmp_path / "memory.max")
    _genai.CONTAINER_LIMIT.write_text(limit)
    assert (_genai._cache_settings(tiny) == {}) == shares


def test_a_session_beside_genai(tiny, random):
    feeds = [{"x": normal(random, 3)}]
    before = harness.check([node("Neg", "x", "y")], feeds)
    assert np.isfinite(forced(start(mlx_ep.genai_model(tiny, device=DEVICE), PROMPT), [6])).all()
    np.testing.assert_array_equal(before.run(None, feeds[0])[0], -feeds[0]["x"])


def test_mistakes_are_named(tiny, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"genai_config\.json"):
        mlx_ep.genai_model(tmp_path)
    (tmp_path / "genai_config.json").write_text("{")
    with pytest.raises(ValueError, match="is not JSON"):
        mlx_ep.genai_model(tmp_path)
    with pytest.raises(ValueError, match="precison"):
        mlx_ep.genai_model(tiny, precison="exact")


def exported(name):
    folder = Path(os.environ.get("ORT_MLX_MODELS", ""), "genai", name)
    if not folder.is_dir():
        pytest.skip("run tests/export_language_models.sh FOLDER, and set ORT_MLX_MODELS=FOLDER")
    return folder


def chat(folder, *arguments, lines=""):
    command = [
        sys.executable,
        "-m",
        "onnxruntime_ep_mlx",
        "chat",
        folder,
        "-o",
        f"device={DEVICE}",
        *arguments,
    ]
    return subprocess.run(command, input=lines, capture_output=True, text=True, check=True, timeout=600)


@pytest.mark.download
@pytest.mark.parametrize("name", ["int4-cpu", "int4-webgpu", "int4-cuda", "int4-paged", "bf16-cuda"])
def test_each_export_is_one_partition_and_answers(name):
    assert harness.partitions(harness.session(exported(name) / "model.onnx", optimize=True)) == 1
    done = chat(exported(name), "--prompt", "What is the capital of France?", "--max-tokens", "6")
    assert done.stdout == "The capital of France is Paris\n"
    assert "tokens a second" in done.stderr


@pytest.mark.download
def test_logits_match_the_cpu_provider():
    ours, theirs = (mlx_ep.genai_model(exported("int4-cuda"), device=device) for device in (DEVICE, "off"))
    tokens = og.Tokenizer(ours).encode("The quick brown fox jumps over the lazy dog.").astype(I32)
    actual, wanted = (forced(start(model, tokens[:-3]), tokens[-3:]) for model in (ours, theirs))
    assert np.abs(actual - wanted).max() < 0.02 * np.abs(wanted).max()


@pytest.mark.download
def test_chat_remembers_earlier_turns():
    lines = "My name is Quill.\n\nWhat is my name?\n"
    done = chat(exported("int4-cpu"), "--json", "--max-tokens", "24", lines=lines)
    _, second = map(json.loads, done.stdout.splitlines())
    assert "Quill" in second["text"]

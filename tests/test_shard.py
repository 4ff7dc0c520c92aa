"""`ort-mlx shard`: the ranks' models together compute what the whole one does."""

import json
import os
from pathlib import Path

import harness
import numpy as np
import pytest
import ranks
from harness import F32, MICROSOFT, ints, node, normal, tensor
from onnxruntime_ep_mlx import _shard_files, cli, distributed

import onnx
from onnx import helper

HIDDEN, HEADS, KV_HEADS, HEAD, COLUMNS, WORDS, BLOCK = 32, 12, 6, 16, 192, 40, 16
LAYERS = [("dense", "packed"), ("blocks", "normed"), ("flat", "apart")]
PROMPT = [1, 30, 7, 22, 9]


class Decoder:
    """Layers in the forms that genai's builder writes."""

    def __init__(self):
        self.random, self.nodes, self.weights = harness.seeded("decoder"), [], {}
        self.inputs = [
            tensor("input_ids", np.int64, [1, "new"]),
            tensor("attention_mask", np.int64, [1, "all"]),
        ]
        self.outputs = [tensor("logits", F32, [1, "new", WORDS])]

    def weight(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array
        return name

    def add(self, op, inputs, **attributes):
        self.nodes.append(node(op, inputs, name := f"v{len(self.nodes)}", **attributes))
        return name

    def product(self, x, rows, columns, form):
        bias = self.weight(normal(self.random, columns, scale=0.1))
        if form == "dense":
            weights = self.weight(normal(self.random, rows, columns, scale=rows**-0.5))
            return self.add("Add", f"{self.add('MatMul', f'{x} {weights}')} {bias}")
        blocks = rows // BLOCK
        bits = self.random.integers(0, 256, (columns, blocks, BLOCK // 2), np.uint8)
        scales = normal(self.random, columns, blocks, scale=0.2 * rows**-0.5)
        zeros = self.random.integers(0, 256, (columns, blocks // 2), np.uint8)
        names = [
            self.weight(bits),
            *(self.weight(a.ravel() if form == "flat" else a) for a in (scales, zeros)),
        ]
        sizes = {"K": rows, "N": columns, "bits": 4, "block_size": BLOCK}
        return self.add("MatMulNBits", f"{x} {' '.join(names)} _ {bias}", domain=MICROSOFT, **sizes)

    def norm(self, x):
        return self.add("SimplifiedLayerNormalization", f"{x} {self.weight(np.ones(HIDDEN, F32))}", axis=-1)

    def norm_and_rotate(self, x, heads):
        rows = self.add("Reshape", f"{x} {self.weight(ints(0, -1, HEAD))}")
        rows = self.add("SimplifiedLayerNormalization", f"{rows} {self.weight(normal(self.random, HEAD))}")
        x = self.add("Reshape", f"{rows} {self.weight(ints(0, -1, heads * HEAD))}")
        angles = normal(self.random, 32, HEAD // 2)
        tables = " ".join(self.weight(a) for a in (ints(3), np.cos(angles), np.sin(angles)))
        return self.add("RotaryEmbedding", f"{x} {tables}", domain=MICROSOFT, num_heads=heads)

    def project(self, x, form, layout):
        widths = ints(HEADS, KV_HEADS, KV_HEADS) * HEAD
        if layout == "apart":
            return " ".join(self.product(x, HIDDEN, int(width), form) for width in widths)
        packed = self.product(x, HIDDEN, int(widths.sum()), form)
        if layout == "packed":
            return f"{packed} _ _"
        self.nodes.append(node("Split", f"{packed} {self.weight(widths)}", f"{x}q {x}k {x}v", axis=-1))
        return f"{self.norm_and_rotate(f'{x}q', HEADS)} {self.norm_and_rotate(f'{x}k', KV_HEADS)} {x}v"

    def layer(self, x, index, form, layout):
        qkv = self.project(self.norm(x), form, layout)
        past, present = (
            [f"{stem}.{index}.{kind}" for kind in ("key", "value")] for stem in ("past", "present")
        )
        self.inputs += [tensor(name, F32, [1, KV_HEADS, "old", HEAD]) for name in past]
        self.outputs += [tensor(name, F32, [1, KV_HEADS, "all", HEAD]) for name in present]
        settings = {"domain": MICROSOFT, "num_heads": HEADS, "kv_num_heads": KV_HEADS}
        mixed = self.add("GroupQueryAttention", f"{qkv} {' '.join(past)} last total", **settings)
        self.nodes[-1].output.extend(present)
        x = self.add("Add", f"{x} {self.product(mixed, HEADS * HEAD, HIDDEN, form)}")
        normed = self.norm(x)
        gate, up = (self.product(normed, HIDDEN, COLUMNS, form) for _ in range(2))
        active = self.add("Mul", f"{gate} {self.add('Sigmoid', gate)}")
        return self.add(
            "Add", f"{x} {self.product(self.add('Mul', f'{active} {up}'), COLUMNS, HIDDEN, form)}"
        )

    def save(self, folder):
        self.nodes += [
            node("Size", "attention_mask", "length"),
            node("Cast", "length", "total", to=onnx.TensorProto.INT32),
            node("Sub", f"total {self.weight(np.ones(1, np.int32))}", "last"),
        ]
        x = self.add("Gather", f"{self.weight(normal(self.random, WORDS, HIDDEN))} input_ids")
        for index, (form, layout) in enumerate(LAYERS):
            x = self.layer(x, index, form, layout)
        self.nodes.append(node("Identity", self.product(self.norm(x), HIDDEN, WORDS, "dense"), "logits"))
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
        graph = harness.graph(self.nodes, self.inputs, self.outputs, self.weights)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
        decoder = {"filename": "model.onnx", "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
        (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": decoder}}))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    Decoder().save(folder := tmp_path_factory.mktemp("tiny"))
    return folder


def greedy_logits(path, prompt, head, steps):
    model = harness.session(Path(path), optimize=True)
    caches = model.get_inputs()[2:]
    past, tokens, rows = [np.zeros((1, each.shape[1], 0, head), F32) for each in caches], prompt, []
    for step in range(steps):
        feed = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(prompt) + step), np.int64)}
        logits, *past = model.run(None, feed | {each.name: x for each, x in zip(caches, past, strict=True)})
        rows.append(logits[0, -1])
        tokens = [rows[-1].argmax()]
    return np.array(rows)


def decode(folder, *arguments):
    rank = distributed.init(strict=True).rank
    np.save(f"{folder}/{rank}.npy", greedy_logits(f"{folder}/rank{rank}/model.onnx", *arguments))


def shard(source, size, folder):
    return cli.main(["shard", str(source), "-n", str(size), "-o", str(folder), "--json"])


def check_split(source, folder, capsys, *arguments, backend="ring", size=3):
    """Returns the bytes that each rank has to itself."""
    assert shard(source, size, folder) == 0
    report = json.loads(capsys.readouterr().out)["ranks"]
    ranks.LAUNCHERS[backend](size, decode, str(folder), *arguments)
    expected = greedy_logits(source / "model.onnx", *arguments)
    for rank in range(size):
        actual = np.load(folder / f"{rank}.npy")
        harness.assert_close(actual, expected, 1e-3)
        assert actual.argmax(1).tolist() == expected.argmax(1).tolist()
    return [each["split_bytes"] for each in report]


def test_three_ranks_compute_the_whole(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_shard_files, "PIECE_BYTES", 700)
    check_split(tiny, tmp_path, capsys, PROMPT, HEAD, 4)
    model = onnx.load(tmp_path / "rank1/model.onnx")
    sums = [each for each in model.graph.node if each.op_type == "AllSum"]
    assert [helper.get_node_attr_value(each, "tag") for each in sums] == [1, 2, 3, 4, 5, 6]
    decoder = json.loads((tmp_path / "rank1/genai_config.json").read_text())["model"]["decoder"]
    assert (decoder["num_attention_heads"], decoder["num_key_value_heads"]) == (HEADS // 3, KV_HEADS // 3)
    with pytest.raises(Exception, match="needs 3 ranks, but there is 1"):
        harness.session(tmp_path / "rank0/model.onnx")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["ring", "nccl"])
def test_two_ranks_share_a_gpu(tiny, tmp_path, capsys, backend):
    check_split(tiny, tmp_path, capsys, PROMPT, HEAD, 4, backend=backend, size=2)


@pytest.mark.download
def test_smollm2_three_ways(tmp_path, capsys):
    source = Path(os.environ.get("ORT_MLX_MODELS", ""), "genai", "int4-cpu")
    if not source.is_dir():
        pytest.skip("run tests/export_language_models.sh, and set ORT_MLX_MODELS")
    own = check_split(source, tmp_path, capsys, [504, 3575, 282, 4649, 314], 64, 6)
    whole = onnx.load(source / "model.onnx").graph.initializer
    layers = sum(len(each.raw_data) for each in whole if "layers" in each.name)
    assert own == pytest.approx([layers / 3] * 3, rel=0.01)
    rest = sum(len(each.raw_data) for each in whole) - layers
    assert (tmp_path / "rank2/model.onnx.data").stat().st_size < 1.03 * (layers / 3 + rest)


@pytest.mark.parametrize(
    ("size", "message"),
    [(4, "6 key-value heads do not divide among 4 ranks"), (1, "must be 2 or more")],
)
def test_what_does_not_divide_is_named(tiny, tmp_path, capsys, size, message):
    assert shard(tiny, size, tmp_path / "out") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_or_left_half_written(tmp_path, capsys):
    Decoder().save(tmp_path)
    assert shard(tmp_path, 2, tmp_path) == 1
    assert "not an empty folder" in capsys.readouterr().err
    os.truncate(tmp_path / "weights", 5000)
    assert shard(tmp_path, 2, tmp_path / "out") == 1
    assert "is too short" in capsys.readouterr().err
    assert not any((tmp_path / "out").iterdir())


def test_a_share_that_is_needed_whole_is_refused(tiny, tmp_path, capsys):
    model = onnx.load(tiny / "model.onnx")
    gate = next(each for each in model.graph.node if each.op_type == "Sigmoid").input[0]
    model.graph.node.append(node("Softmax", gate, "extra"))
    onnx.save(model, tmp_path / "model.onnx")
    assert shard(tmp_path / "model.onnx", 2, tmp_path / "out") == 1
    assert f"(Softmax): it needs all of '{gate}'" in capsys.readouterr().err

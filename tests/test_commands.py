"""The commands `explain`, `verify`, `bench`, `trace` and `doctor`."""

import json

import numpy as np
import pytest
from harness import DEVICE, F32, I64, ON_GPU, ints, model, node, normal
from onnxruntime_ep_mlx.cli import main, verify

import onnx


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs `ort-mlx`, and gives its exit code, output and errors."""
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_DEVICE", DEVICE)
    return lambda *words: (main([str(word) for word in words]), *capfd.readouterr())


@pytest.fixture
def chain(tmp_path, random):
    """Sixty nodes, with their weights in a second file, in a folder as the hub's client lays it out."""
    nodes, weights = [], {}
    for i in range(15):
        weights[f"w{i}"] = normal(random, 20, 20, scale=0.2)
        nodes += [
            node("MatMul", f"h{i} w{i}", f"m{i}"),
            node("Add", f"m{i} h0", f"a{i}", name=f"add {i}"),
            node("Shape", f"a{i}", f"s{i}"),
            node("Reshape", f"a{i} s{i}", f"h{i + 1}"),
        ]
    proto = model(nodes, [{"h0": np.ones((n, 20), F32)} for n in (1, 2)], "h15", weights)
    blobs, snapshot = tmp_path / "blobs", tmp_path / "my models"
    blobs.mkdir()
    snapshot.mkdir()
    onnx.save(proto, blobs / "chain.onnx", save_as_external_data=True, location="chain.onnx_data")
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    return snapshot / "chain.onnx"


def saved(folder, nodes, feeds):
    onnx.save(model(nodes, feeds), folder / "model.onnx")
    return folder / "model.onnx"


def test_explain(command, tmp_path):
    nodes = [node("Neg", "x", "a"), node("Cast", "a", "y", to=8, name="\x1b[2J\nodd")]
    path = saved(tmp_path, nodes, [{"x": np.ones(3, F32)}])
    code, out, _ = command("explain", path)
    assert code == 0
    assert "takes 1 of 2 nodes, in 1 partition." in out
    assert r"\x1b[2J odd  output 0 holds string" in out
    report = json.loads(command("explain", path, "--json")[1])
    assert report["declined"] == [
        {"node": "\x1b[2J\nodd", "operator": "Cast", "reason": "output 0 holds string"}
    ]


def test_verify_passes_a_right_model(command, chain):
    code, out, errors = command("verify", chain, "--json", "--dim", "h0_0=5")
    report = json.loads(out)
    assert (code, errors, report["matches"], report["node"]) == (0, "", True, None)
    assert report["errors"]["h15"] < 1e-5


@pytest.mark.parametrize("layer", [0, 6, 14])
def test_verify_names_the_wrong_node(command, chain, monkeypatch, layer):
    real = verify.InferenceSession

    def faulty(source, settings, **options):
        proto = onnx.load_from_string(source)
        next(each for each in proto.graph.node if each.name == f"add {layer}").op_type = "Sub"
        return real(proto.SerializeToString(), settings, **options)

    monkeypatch.setattr(verify, "InferenceSession", faulty)
    code, out, _ = command("verify", chain)
    assert code == 1
    assert f"The first node that diverges is 'add {layer}' (Add)." in out


def test_the_search_ends_at_a_wrong_node_with_right_operands(random):
    for _ in range(100):
        count = random.integers(1, 300)
        parents = [set(random.integers(max(0, i - 9), i, 2).tolist()) if i else set() for i in range(count)]
        wrong = {count - 1, random.integers(count)}
        for i in range(count):
            if parents[i] & wrong and random.random() < 0.7:  # the others hide the fault
                wrong.add(i)
        found = verify.find_culprit(
            parents, count - 1, lambda probes, wrong=wrong: [*wrong.intersection(probes)]
        )
        assert found in wrong
        assert not parents[found] & wrong


def test_difference():
    values = np.array([np.nan, np.inf, 4, 1], F32)
    assert verify.difference(values, values) == 0
    assert verify.difference(values + np.array([0, 0, 0, 1], F32), values) == 0.25
    for other in (values[1:], np.nan_to_num(values), values * np.array([1, -1, 1, 1], F32)):
        assert verify.difference(other, values) == np.inf
    assert verify.difference(ints(10**6), ints(10**6 + 1)) == np.inf
    steps = [np.array([n, 7], np.uint8) for n in (0, 1, 52)]
    assert [verify.difference(steps[0], each, is_output=False) for each in steps] == [0, 0, 0.2]


def test_verify_refuses_to_compare_the_cpu_provider_with_itself(command, tmp_path):
    path = saved(tmp_path, [node("Cast", "x", "y", to=8)], [{"x": np.ones(3, F32)}])
    assert command("verify", path) == (
        1,
        "",
        "ort-mlx: the provider takes none of the model; `ort-mlx explain` says why\n",
    )


def test_bench_takes_given_inputs_and_draws_the_rest_to_fit(command, tmp_path):
    feeds = [{"x": np.ones((n, n + 1), F32), "k": np.ones((n, n + 1), I64)} for n in (1, 2)]
    proto = model([node("Cast", "k", "f", to=1), node("Mul", "x f", "y")], feeds)
    proto.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "x_0"
    onnx.save(proto, tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", x=np.ones((5, 7), F32))
    words = ["bench", tmp_path / "model.onnx", "--inputs", tmp_path / "x.npz", "--seconds", "0"]
    results = json.loads(command(*words, "--dim", "k.1=7", "--json")[1])["providers"]
    ours, theirs = results["MLXExecutionProvider"], results["CPUExecutionProvider"]
    assert ours["shapes"] == theirs["shapes"] == {"x": [5, 7], "k": [5, 7]}
    assert (ours["runs"], ours["cpu_provider_nodes"], theirs["cpu_provider_nodes"]) == (3, 0, 2)
    assert "CPUExecutionProvider" in command(*words, "--dim", "k_1=1")[1]
    code, _, errors = command(*words)
    assert code == 1
    assert "k [5, 32]. --dim and --inputs set others" in errors


def test_trace(command, tmp_path):
    nodes = [node("Sigmoid", "x", "s", name="first"), node("MatMul", "s x", "y", name="second")]
    words = ["trace", saved(tmp_path, nodes, [{"x": np.ones((8, 8), F32)}]), "--output", tmp_path / "t.json"]
    report = json.loads(command(*words, "--json")[1])
    assert {each["node"]: each["operator"] for each in report["nodes"]} == {
        "first": "Sigmoid",
        "second": "MatMul",
    }
    assert report["nodes"][0]["microseconds"] >= report["nodes"][1]["microseconds"] > 0
    assert "gpu.op" in {event["cat"] for event in json.loads((tmp_path / "t.json").read_text())}
    code, out, _ = command(*words, "--top", "1")
    assert (code, out.count("[8, 8]")) == (0, 1)


@pytest.mark.parametrize("name", ["explain", "verify", "bench", "trace"])
def test_errors_are_one_line(command, chain, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.onnx").write_text("version 1 of a pointer to a large file\n")
    attempts = [
        ([tmp_path / "absent.onnx"], "there is no file"),
        ([tmp_path], "is a folder"),
        ([tmp_path / "text.onnx"], "text.onnx"),
        ([chain, "-o", "precision=half"], "exact, tf32, fp16"),
        ([chain, "--inputs", tmp_path / "text.onnx"], "numpy.savez"),
    ]
    if name != "explain" or ON_GPU:  # it needs inputs only for its kernels
        attempts.append(([chain, "--dim", "batch=2"], "no open size 'batch'; it has h0_0, h0.0"))
    for words, message in attempts:
        code, _, errors = command(name, *words)
        (line,) = (each for each in errors.splitlines() if not each.endswith("..."))
        assert code == 1
        assert line.startswith("ort-mlx: ")
        assert message in line


def test_doctor(command, monkeypatch):
    code, out, _ = command("doctor", "--json")
    names = [each["name"] for each in json.loads(out)["checks"] if each["ok"]]
    assert (code, "MLX on the CPU" in names, "MLX on the GPU" in names) == (0, True, ON_GPU)
    monkeypatch.setenv("ONNXRUNTIME_EP_MLX_DEVICE", "fast")
    code, out, _ = command("doctor")
    assert code == 1
    assert 'ONNXRUNTIME_EP_MLX_DEVICE is "fast"' in out


@pytest.mark.download
def test_a_model_by_its_name_on_the_hub(command):
    assert json.loads(command("explain", "Xenova/all-MiniLM-L6-v2", "--json")[1])["partitions"] == 1


def test_each_command_says_what_to_do_next(command, chain, tmp_path, capfd):
    for name, following in [("explain", "verify"), ("verify", "bench"), ("bench", "trace")]:
        assert command(name, chain)[1].endswith(f": ort-mlx {following} '{chain}'\n")
    assert "\nort-mlx: option trace: cannot write" in command("trace", chain, "--output", tmp_path / "a/t")[2]
    assert "device=off leaves" in command("explain", chain, "-o", "device=off")[2]
    with pytest.raises(SystemExit):
        command()
    assert "`ort-mlx doctor` is a good start" in capfd.readouterr().err

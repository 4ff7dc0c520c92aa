"""Time a hybrid model with Qwen3.5-4B's sizes and drawn int4 weights beside the CUDA provider.

    python hybrid.py [--operator GatedDeltaNet|LinearAttention] [--layers N] [--prompt N]
    python hybrid.py --errors | --step

The layers are spelled as onnxruntime-genai's builder spells them; only the last token gets logits. Caches and
states stay on the GPU, and each is bound as both past and present. Runners and `error` are as in score.py.
With --errors, one GatedDeltaNet layer of each provider is compared with a float64 recurrence instead.
With --step, it gives what one more such layer adds to a graph that takes a single token.
"""

import argparse
import os
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import generated
import numpy as np
import score
from generated import MS, Decoder, DecoderGraph
from workloads import Feeds, Workload, gdn

import onnx
from onnx import TensorProto as T
from onnx import helper

SIZES = Decoder(32, 2560, 16, 4, 256, 9216, 248320)
KEY_HEADS, VALUE_HEADS, SIZE, TAPS, ROTATED = 16, 32, 128, 4, 64
KEYS, VALUES = KEY_HEADS * SIZE, VALUE_HEADS * SIZE
CHANNELS = 2 * KEYS + VALUES


class HybridGraph(DecoderGraph):
    """Three of every four layers are recurrent."""

    def __init__(self, c: Decoder, stem: Path, operator: str) -> None:
        super().__init__(c, stem, 0)
        self.operator = operator

    def apply(self, op: str, *inputs: str, domain: str = "", **attributes: object) -> str:
        return self.emit(op, list(inputs), [f"{op}.{len(self.nodes)}"], domain, **attributes)

    def array(self, values: object, dtype: type = np.int64) -> str:
        return self.given(f"array.{len(self.weights)}", np.array(values, dtype))

    def reshape(self, x: str, *last: int) -> str:
        return self.apply("Reshape", x, self.array([0, 0, *last]))

    def split(self, x: str, *sizes: int) -> list[str]:
        parts = [f"{x}.{i}" for i in range(len(sizes))]
        self.emit("Split", [x, self.array(sizes)], parts, axis=-1)
        return parts

    def state(self, name: str, dtype: int, *shape: int) -> tuple[str, str]:
        self.outputs.append(helper.make_tensor_value_info(f"present.{name}", dtype, shape))
        return self.input(f"past.{name}", dtype, *shape), f"present.{name}"

    def convolve(self, i: int, x: str) -> str:
        past, present = self.state(f"{i}.conv", T.FLOAT16, 1, CHANNELS, TAPS - 1)
        taps = self.array(self.random.normal(0, 0.5, (CHANNELS, 1, TAPS)), np.float16)
        operands = [
            self.apply("Transpose", x, perm=[0, 2, 1]),
            taps,
            self.array([0] * CHANNELS, np.float16),
            past,
        ]
        x = self.emit("CausalConvWithState", operands, [f"{i}.convolved", present], MS, activation="silu")
        return self.apply("Transpose", x, perm=[0, 2, 1])

    def recur(self, i: int, q: str, k: str, v: str, a: str, b: str) -> str:
        dtype = T.FLOAT if self.operator == "GatedDeltaNet" else T.FLOAT16
        past, present = self.state(f"{i}.recurrent", dtype, 1, VALUE_HEADS, SIZE, SIZE)
        outputs, rates = [f"{i}.recalled", present], self.random.uniform(0.01, 1, VALUE_HEADS)
        shift = self.array(self.random.normal(-2, 1, VALUE_HEADS), np.float32)
        q, k = (self.reshape(x, KEY_HEADS, SIZE) for x in (q, k))
        if self.operator == "GatedDeltaNet":
            gates = [self.apply("Cast", x, to=T.FLOAT) for x in (a, b)]
            operands = [q, k, self.reshape(v, VALUE_HEADS, SIZE), "", *gates, past]
            operands += [self.array(np.log(rates), np.float32), shift]
            forms = {"gate_activation": "qwen", "beta_activation": "sigmoid", "qk_l2_norm": 1}
            return self.reshape(self.emit(self.operator, operands, outputs, MS, **forms), VALUES)
        q, k = (self.reshape(self.apply("LpNormalization", x, axis=-1, p=2), KEYS) for x in (q, k))
        gates = [f"{i}.decay", f"{i}.beta"]
        self.emit("LinearAttentionGate", [a, shift, self.array(-rates, np.float32), b], gates, MS)
        operands = [self.apply("Mul", q, self.array(SIZE**-0.5, np.float16)), k, v, past, *gates]
        heads = {"q_num_heads": KEY_HEADS, "kv_num_heads": VALUE_HEADS}
        return self.emit(self.operator, operands, outputs, MS, scale=1.0, **heads)

    def recurrent_layer(self, i: int, x: str) -> str:
        hidden = self.c.hidden
        packed, z = self.linear(f"{i}.qkv", x, hidden, CHANNELS), self.linear(f"{i}.z", x, hidden, VALUES)
        b, a = (self.dense(f"{i}.{name}", x, hidden, VALUE_HEADS) for name in "ba")
        q, k, v = self.split(self.convolve(i, packed), KEYS, KEYS, VALUES)
        gain = self.array(self.random.normal(1, 0.1, SIZE), np.float16)
        x = self.apply("GatedRMSNorm", self.recur(i, q, k, v, a, b), gain, z, domain=MS, epsilon=1e-6)
        return self.linear(f"{i}.out", x, VALUES, hidden)

    def rotate(self, x: str, heads: int) -> str:
        size = self.c.head_size
        gain = self.array(self.random.normal(1, 0.1, size), np.float16)
        x = self.apply("Reshape", x, self.array([0, -1, size]))
        x = self.apply("SimplifiedLayerNormalization", x, gain, epsilon=1e-6, axis=-1)
        x = self.apply("Cast", self.apply("Reshape", x, self.array([0, -1, heads * size])), to=T.FLOAT)
        layout = {"rotary_embedding_dim": ROTATED, "mrope_section": [11, 11, 10], "mrope_layout": 1}
        x = self.apply("MRotaryEmbedding", x, "positions", *self.tables, domain=MS, num_heads=heads, **layout)
        return self.apply("Cast", x, to=T.FLOAT16)

    def attention(self, i: int, x: str, lengths: list[str]) -> str:
        if i % 4 < 3:
            return self.recurrent_layer(i, x)
        c = self.c
        width, kv_width = c.heads * c.head_size, c.kv_heads * c.head_size
        packed = self.linear(f"{i}.qkv", x, c.hidden, 2 * width + 2 * kv_width)
        both, k, v = self.split(packed, 2 * width, kv_width, kv_width)
        halves = self.split(self.reshape(both, c.heads, 2 * c.head_size), c.head_size, c.head_size)
        q, gate = (self.reshape(half, width) for half in halves)
        shape = (1, c.kv_heads, c.positions, c.head_size)
        past, present = zip(
            *(self.state(f"{i}.{kind}", T.FLOAT16, *shape) for kind in ("key", "value")), strict=True
        )
        operands = [self.rotate(q, c.heads), self.rotate(k, c.kv_heads), v, *past, *lengths]
        heads = {"num_heads": c.heads, "kv_num_heads": c.kv_heads}
        x = self.emit("GroupQueryAttention", operands, [f"{i}.attention", *present], MS, **heads)
        return self.linear(f"{i}.out", self.apply("Mul", x, self.apply("Sigmoid", gate)), width, c.hidden)

    def model(self) -> onnx.ModelProto:
        self.input("positions", T.INT64, 3, 1, "tokens")
        angles = np.outer(
            np.arange(self.c.positions), 1e7 ** -np.linspace(0, 1, ROTATED // 2, endpoint=False)
        )
        self.tables = [self.array(function(angles), np.float32) for function in (np.cos, np.sin)]
        return super().model()


def write_model(folder: Path, operator: str, layers: int, positions: int) -> Path:
    path = folder / f"{operator}.onnx"
    onnx.save(
        HybridGraph(replace(SIZES, layers=layers, positions=positions), folder / operator, operator).model(),
        path,
    )
    return path


def presents(pasts: Iterable[str]) -> dict[str, str]:
    return {name.replace("past", "present"): name for name in pasts}


def workload(path: Path, step: str, tokens: int, totals: list[int]) -> Workload:
    inputs = onnx.load(path, load_external_data=False).graph.input
    states = {each.name: each.type.tensor_type for each in inputs if each.name.startswith("past.")}

    def feeds(random: np.random.Generator) -> list[Feeds]:
        drawn, given = {}, {}
        for name, kind in states.items():
            shape, dtype = (
                tuple(d.dim_value for d in kind.shape.dim),
                helper.tensor_dtype_to_np_dtype(kind.elem_type),
            )
            if (shape, dtype) not in drawn:
                drawn[shape, dtype] = random.normal(size=shape).astype(dtype)
            given[name] = drawn[shape, dtype]
        return [
            {
                "input_ids": random.integers(0, SIZES.vocabulary, (1, tokens)),
                "positions": np.tile(np.arange(total - tokens, total), (3, 1, 1)),
                "seqlens_k": np.array([total - 1], np.int32),
                "total": np.array([total], np.int32),
                **given,
            }
            for total in totals
        ]

    shapes, resident = ((1, 1, SIZES.vocabulary),), ("past.*", "present.*")
    return Workload(f"hybrid-{step}", path.stem, feeds, shapes, resident, presents(states))


def workloads(path: Path, prompt: int) -> list[Workload]:
    # Longest first, as in the scoreboard.
    return [
        workload(path, "decode", 1, list(range(640, 384, -1))),
        workload(path, "prefill", prompt, [prompt] * 3),
    ]


def measure(path: Path, runner: str, work: Workload) -> dict:
    label, _, settings, config = score.set_up(runner, work)
    provider = score.MLX if runner == "mlx" else score.CUDA
    feeds = work.feeds(np.random.default_rng(0))
    return score.measure(path, provider, settings, config, work, feeds) | {"set_up": label}


def time_model(folder: Path, options: argparse.Namespace) -> None:
    path = write_model(folder, options.operator, options.layers, max(options.prompt, generated.CAPACITY))
    rows, runners = workloads(path, options.prompt), options.runners.split(",")
    results = {runner: {work.name: measure(path, runner, work) for work in rows} for runner in runners}
    score.report(rows, results)


def recurrence(feeds: Feeds) -> list[np.ndarray]:
    q, k, v, decay, beta, states = (
        feeds[name].astype(float) for name in ("q", "k", "v", "decay", "beta", "state")
    )
    q, k = (x[:, 0] / np.sqrt((x[:, 0] ** 2).sum(-1, keepdims=True) + 1e-12) for x in (q, k))
    state, outputs = states[0], np.empty_like(v)
    for t in range(len(v)):
        state *= np.exp(decay[t])[:, None, None]
        state += (beta[t, :, None] * (v[t] - state @ k[t]))[..., None] * k[t]
        outputs[t] = state @ q[t] / SIZE**0.5
    return [outputs, states]


def print_errors(folder: Path) -> None:
    """Relative distances of the output and of the final state."""
    path, random = folder / "layer.onnx", np.random.default_rng(0)
    onnx.save(generated.gated_delta_net(1, 2), path)
    sessions = {provider: score.open_session(path, provider, {}, {}) for provider in (score.CUDA, score.MLX)}
    print(f"{'tokens':>6} {'decay':>6} {'shared':>6}", *(f"{provider:>24}" for provider in sessions))
    cases = [
        (16, 0.1, 0),
        (2048, 0.1, 0),
        (2048, 3, 0),
        (2048, 0, 0),
        (2048, 0, 1),
        (2048, 0, 30),
        (32000, 0.1, 0),
        (32000, 0, 3),
    ]
    for tokens, decay, shared in cases:  # `shared` is the size of a part that all keys have in common
        q, k, v = (random.normal(size=(tokens, heads, SIZE)) for heads in (1, 1, 2))
        vectors = {"q": q, "k": k + shared * random.normal(size=SIZE), "v": v}
        feeds = {name: x.astype(np.float16) for name, x in vectors.items()}
        feeds["decay"], feeds["beta"] = random.random((2, tokens, 2), np.float32) * np.float32(
            [[[-decay]], [[1]]]
        )
        feeds["state"] = random.standard_normal((1, 2, SIZE, SIZE), np.float32)
        wanted, cells = recurrence(feeds), []
        for session in sessions.values():
            pairs = zip(session.run(None, feeds), wanted, strict=True)
            cells += [f"{score.distance([actual], [exact]):12.2e}" for actual, exact in pairs]
        print(f"{tokens:6} {decay:6} {shared:6}", "".join(cells), flush=True)


def write_chain(path: Path, layers: int) -> list[str]:
    """Each layer takes the output of the one before as its values. Gives the names of the states."""
    info, shape = helper.make_tensor_value_info, (1, VALUE_HEADS, SIZE, SIZE)
    inputs = [info(name, T.FLOAT16, (1, KEY_HEADS, SIZE)) for name in "qk"]
    inputs += [info("v0", T.FLOAT16, shape[:3]), *(info(name, T.FLOAT, shape[:2]) for name in ("g", "b"))]
    outputs, nodes = [info(f"v{layers}", T.FLOAT16, shape[:3])], []
    for i in range(layers):
        operands, results = ["q", "k", f"v{i}", "", "g", "b", f"past.{i}"], [f"v{i + 1}", f"present.{i}"]
        nodes.append(helper.make_node("GatedDeltaNet", operands, results, domain=MS, qk_l2_norm=1))
        inputs.append(info(operands[-1], T.FLOAT, shape))
        outputs.append(info(results[-1], T.FLOAT, shape))
    onnx.save(generated.finish(nodes, inputs, outputs), path)
    return [f"past.{i}" for i in range(layers)]


def chain_workload(path: Path, layers: int) -> Workload:
    states = write_chain(path, layers)

    def feeds(random: np.random.Generator) -> list[Feeds]:
        one = gdn("step", 1, 0.1).feeds(random)[0]
        named = {"q": one["q"], "k": one["k"], "v0": one["v"], "g": one["decay"], "b": one["beta"]}
        return [named | dict.fromkeys(states, one["state"])] * 3

    return Workload("step", path.stem, feeds, ((1, VALUE_HEADS, SIZE),), ("*",), presents(states))


def time_step(folder: Path, runners: list[str]) -> None:
    """The time includes the host's work on two more tensors."""
    path = folder / "chain.onnx"
    for runner in runners:
        few, many = (measure(path, runner, chain_workload(path, layers))["ms"] for layers in (32, 96))
        print(f"{runner}: {(many - few) / 64 * 1e3:.2f} us a layer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--operator", choices=["GatedDeltaNet", "LinearAttention"], default="GatedDeltaNet")
    parser.add_argument("--layers", type=int, default=SIZES.layers)
    parser.add_argument("--prompt", type=int, default=1024)
    parser.add_argument("--runners", default="cuda,cuda-tuned,mlx")
    parser.add_argument("--errors", action="store_true")
    parser.add_argument("--step", action="store_true")
    options = parser.parse_args()
    os.environ |= {"ONNXRUNTIME_EP_MLX_DEVICE": "gpu", "ONNXRUNTIME_EP_MLX_DEVICE_TENSORS": "1"}
    score.register()
    with tempfile.TemporaryDirectory() as folder:
        if options.errors:
            print_errors(Path(folder))
        elif options.step:
            time_step(Path(folder), options.runners.split(","))
        else:
            time_model(Path(folder), options)


if __name__ == "__main__":
    main()

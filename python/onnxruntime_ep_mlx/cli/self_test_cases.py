"""The small models of the self-test, each of which reaches one kernel or fast path."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx import TensorProto, helper

TYPES = {"float32": TensorProto.FLOAT, "float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}
MICROSOFT = "com.microsoft"


@dataclass
class Case:
    """A tuple stands for normal numbers of that shape. Float32 takes the type under test, and float64
    becomes float32."""

    name: str
    nodes: list[Any]
    inputs: dict[str, Any]
    weights: dict[str, Any] = field(default_factory=dict)
    types: tuple[str, ...] = tuple(TYPES)
    is_fused: bool = True
    outputs: str = "y"
    metal_kernel: str | None = None  # ours, which must have passed its check at first use


def node(op: str, inputs: str, output: str = "y", /, **attributes: Any) -> Any:
    """Names are separated by spaces, and `_` leaves an input out."""
    names = ["" if name == "_" else name for name in inputs.split()]
    return helper.make_node(op, names, output.split(), **attributes)


def row_cases() -> Iterator[Case]:
    for width in (70, 5000):
        x, vectors = {"x": (2, 5, width)}, {"s": (width,), "b": (width,)}
        yield Case(f"layer norm of {width}", [node("LayerNormalization", "x s b")], x, vectors)
        yield Case(f"RMS norm of {width}", [node("RMSNormalization", "x s")], x, {"s": (width,)})
        yield Case(
            f"softmax of {width}", [node("Softmax", "x")], x, types=("float32", "float16"), is_fused=False
        )
    chain = [node("Mul", "x s", "a"), node("Tanh", "a", "b"), node("Less", "b z", "c")]
    chain += [node("Erf", "x", "d"), node("Where", "c d b", "e"), node("Sigmoid", "e")]
    yield Case("elementwise chain", chain, {"x": (3, 7, 33), "z": (7, 1)}, {"s": (33,)})
    terms: dict[str, Any] = {f"x{i}": (5, 9) for i in range(40)}
    yield Case("sum of 40 tensors", [node("Sum", " ".join(terms))], terms, types=("float32",))


def product_cases(random: np.random.Generator) -> Iterator[Case]:
    for rows in (1, 70):
        nodes = [node("MatMul", "x w", "p"), node("Add", "p b")]
        yield Case(f"linear of {rows} by 300", nodes, {"x": (rows, 300)}, {"w": (300, 130), "b": (130,)})
    for bits, block, depth, has_zeros in [
        (4, 32, 512, False),
        (4, 16, 200, True),
        (8, 128, 256, True),
        (2, 256, 300, True),
    ]:
        width, blocks = 72, -(-depth // block)
        weights = {
            "w": random.integers(0, 256, (width, blocks, block * bits // 8), np.uint8),
            "s": random.random((width, blocks), np.float32) / 2**bits,
        }
        if has_zeros:
            weights["z"] = random.integers(0, 256, (width, -(-blocks * bits // 8)), np.uint8)
        sizes = {"K": depth, "N": width, "bits": bits, "block_size": block}
        nodes = [node("MatMulNBits", f"x {' '.join(weights)}", domain=MICROSOFT, **sizes)]
        for rows in (1, 70):
            yield Case(
                f"{bits}-bit linear, block {block}, {rows} by {depth}", nodes, {"x": (rows, depth)}, weights
            )
    forms: list[tuple[str, tuple[int, ...], dict[str, Any]]] = [
        ("3x3", (32, 32, 3, 3), {"pads": [1] * 4}),
        ("depthwise", (32, 1, 3, 3), {"group": 32, "strides": [2, 2]}),
        ("grouped and dilated", (16, 8, 3, 2), {"group": 4, "dilations": [2, 1], "pads": [0, 1, 2, 0]}),
        ("1D", (24, 32, 5), {"dilations": [3]}),
        ("1D depthwise, padded at the end", (32, 1, 4), {"group": 32, "pads": [0, 3]}),
    ]
    for name, weight, settings in forms:
        x, both = {"x": (2, 32, *[19] * (len(weight) - 2))}, {"w": weight, "b": weight[:1]}
        yield Case(
            f"convolution, {name}",
            [node("Conv", "x w b", **settings)],
            x,
            both,
            ("float32", "float16"),
            False,
        )


def attention_cases(random: np.random.Generator) -> Iterator[Case]:
    for size, queries, keys in [(64, 1, 70), (128, 2, 4200), (64, 70, 70), (40, 33, 50), (256, 40, 40)]:
        inputs: dict[str, Any] = {
            "q": (3, 4, queries, size),
            "k": (3, 2, keys, size),
            "v": (3, 2, keys, size),
        }
        name = f"attention, head size {size}, {queries} by {keys}"
        yield Case(name, [node("Attention", "q k v", is_causal=int(queries == keys))], inputs)
        # Padding as exporters write it. Two rows see nothing, and give a mean and zeros.
        mask = np.where(random.random((3, 1, queries, keys)) < 0.3, -np.inf, 0).astype(np.float32)
        mask[0, :, -1], mask[1, :, -1] = -3e38, -np.inf
        yield Case(f"{name}, masked", [node("Attention", "q k v m")], {**inputs, "m": mask})


def cache_cases(random: np.random.Generator) -> Iterator[Case]:
    for tokens, past, kernel in [(1, 150, "cached_attention"), (3, 40, "cached_attention"), (20, 9, None)]:
        caches = {"past_k": (1, 2, 200, 64), "past_v": (1, 2, 200, 64)}
        lengths = {
            "last": np.array([past + tokens - 1], np.int32),
            "total": np.array(past + tokens, np.int32),
        }
        angles = random.random((200, 32), np.float32) * 6
        settings = {"domain": MICROSOFT, "num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
        yield Case(
            f"rotary attention to a cache, {tokens} after {past}",
            [node("GroupQueryAttention", "x _ _ past_k past_v last total cos sin", "y k v", **settings)],
            {"x": (1, tokens, 512), **caches, **lengths},
            {"cos": np.cos(angles), "sin": np.sin(angles)},
            outputs="y k v",
            metal_kernel=kernel,
        )


def expert_cases(random: np.random.Generator) -> Iterator[Case]:
    plain, packed = {}, {}
    for name, (width, depth) in {"up": (256, 64), "down": (64, 128)}.items():
        plain[name] = random.standard_normal((6, width, depth), np.float32) / 8
        packed[name] = random.integers(0, 256, (6, width, depth // 2), np.uint8)
        packed[f"{name}_s"] = random.random((6, width, depth // 32), np.float32) / 16
    settings = {"domain": MICROSOFT, "k": 2, "activation_type": "swiglu", "swiglu_fusion": 1}
    quantized = {**settings, "expert_weight_bits": 4, "block_size": 32, "weights_prepacked": 0}
    for tokens in (1, 70):
        logits = random.permuted(np.tile(np.arange(6, dtype=np.float32), (tokens, 1)), axis=1)
        inputs = {"x": (tokens, 64), "r": logits}
        yield Case(f"experts of {tokens}", [node("MoE", "x r up _ down", **settings)], inputs, plain)
        nodes = [node("QMoE", "x r up up_s _ down down_s", **quantized)]
        yield Case(f"4-bit experts of {tokens}", nodes, inputs, packed)


def selective_scan() -> Any:
    steps = [node("Mul", "dt rate", "exponent"), node("Exp", "exponent", "gate")]
    steps += [node("Mul", "gate h", "kept"), node("Mul", "u b", "added"), node("Add", "kept added", "next")]
    steps += [node("MatMul", "next c", "out")]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names.split()]
        for names in ("h dt u b c", "next out")
    )
    body = helper.make_graph(steps, "token", inputs, outputs)
    return node("Scan", "state all_dt all_u all_b all_c", "new y", body=body, num_scan_inputs=4)


def state_cases(random: np.random.Generator) -> Iterator[Case]:
    for counts, kernel in [([70, 0, 9], "delta_chunks"), ([1, 1, 1], "delta_steps")]:
        tokens = sum(counts)
        inputs: dict[str, Any] = {"q": (tokens, 2, 128), "k": (tokens, 2, 128), "v": (tokens, 4, 128)}
        inputs |= {"bounds": np.cumsum([0, *counts], dtype=np.int32), "decay": -random.random((tokens, 4))}
        inputs |= {"beta": random.random((tokens, 4)), "state": random.standard_normal((3, 4, 128, 128))}
        inputs |= {"kept": np.full(3, 2, np.int32)}
        settings = {"domain": MICROSOFT, "qk_l2_norm": 1, "state_update_capacity": 2}
        yield Case(
            f"gated delta rule of {tokens}",
            [node("GatedDeltaNet", "q k v bounds decay beta state _ _ kept", "y new updates", **settings)],
            inputs,
            outputs="y new updates",
            metal_kernel=kernel,
        )
    yield Case(
        "causal convolution",
        [
            node(
                "VarlenCausalConvWithState",
                "x w bounds b state",
                "y new",
                domain=MICROSOFT,
                activation="silu",
            )
        ],
        {"x": (40, 200), "bounds": np.array([0, 37, 37, 38, 40], np.int32), "state": (4, 200, 3)},
        {"w": (200, 1, 4), "b": (200,)},
        outputs="y new",
        metal_kernel="causal_conv",
    )
    rows = {"all_dt": random.random((37, 70, 1)), "all_u": (37, 70, 1), "all_b": (37, 16), "all_c": (37, 16)}
    yield Case(
        "selective scan",
        [selective_scan()],
        {"state": (70, 16), **rows},
        {"rate": -random.random((70, 16))},
        ("float32",),
        outputs="y new",
        metal_kernel="selective_scan",
    )


def primitive_cases(random: np.random.Generator) -> Iterator[Case]:
    """Those for which Metal has no kernel, or one with another meaning."""
    places = random.integers(0, 9, (200, 1))
    integers = {name: random.integers(-(2**20), 2**20, (rows, 3)) for name, rows in (("x", 9), ("u", 200))}
    scatter = [node("ScatterND", "x i u", reduction="add")]
    wide = [node("Cast", "x", "a", to=TensorProto.DOUBLE), node("Mul", "a a")]
    pairs = {"a": random.integers(-999, 999, 64), "b": random.choice([-7, -1, 3, 50], 64)}
    forms: list[tuple[str, list[Any], dict[str, Any]]] = [
        ("scatter of floats", scatter, {"x": (9, 3), "i": places, "u": (200, 3)}),
        ("scatter of int64", scatter, {**integers, "i": places}),
        ("float64", wide, {"x": (4, 9)}),
        ("integer division", [node("Div", "a b")], pairs),
        ("float remainder", [node("Mod", "a b", fmod=1)], {"a": (64,), "b": (64,)}),
        ("an input read in place", [node("Neg", "x")], {"x": random.random(100_003, np.float32)[4:]}),
    ]
    for name, nodes, inputs in forms:
        yield Case(name, nodes, inputs, types=("float32",), is_fused=False)


def cases() -> list[Case]:
    random = np.random.default_rng(0)
    kinds = (product_cases, attention_cases, cache_cases, expert_cases, state_cases, primitive_cases)
    return [*row_cases(), *(case for kind in kinds for case in kind(random))]

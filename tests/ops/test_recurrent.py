"""RNN, GRU and LSTM."""

import numpy as np
import pytest
from harness import F16, F32, F64, I32, MICROSOFT, check, model, node, normal, session

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(random, kind, hidden, direction, sizes, dtype=F32, optional="b lengths h c", **attributes):
    """A node, its feeds for each (steps, batch), its outputs and its weights."""
    count, rows = 1 + (direction == "bidirectional"), GATES[kind] * hidden
    shapes = {
        "w": (count, rows, 5),
        "r": (count, rows, hidden),
        "b": (count, 2 * rows),
        "p": (count, 3 * hidden),
    }
    names = ["b", "lengths", "h", "c", "p"][: 5 if kind == "LSTM" else 3]
    names = ["x", "w", "r"] + [name if name in optional.split() else "_" for name in names]
    weights = {
        k: normal(random, *v, dtype=dtype, scale=hidden**-0.5) for k, v in shapes.items() if k in names
    }

    def feed(steps, batch):
        values = {name: normal(random, count, batch, hidden, dtype=dtype) for name in "hc"}
        values |= {"x": normal(random, steps, batch, 5, dtype=dtype)}
        values |= {"lengths": np.append(random.integers(0, steps + 1, batch - 1), steps).astype(I32)}
        return {name: value for name, value in values.items() if name in names}

    outputs = "y last cell" if kind == "LSTM" else "y last"
    made = node(kind, " ".join(names), outputs, hidden_size=hidden, direction=direction, **attributes)
    return [made], [feed(*each) for each in sizes], outputs, weights


@pytest.mark.parametrize(
    ("hidden", "direction"), [(3, "forward"), (33, "reverse"), (130, "bidirectional"), (400, "forward")]
)
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_usual_layers(random, kind, hidden, direction):
    attributes = {"linear_before_reset": 1} if kind == "GRU" else {}
    check(*layer(random, kind, hidden, direction, [(7, 3), (1, 1), (2, 40)], **attributes))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("RNN", {}),
        ("RNN", {"activations": ["Relu", "Softsign"], "optional": ""}),
        ("GRU", {}),
        ("GRU", {"clip": 0.4, "linear_before_reset": 1}),
        ("LSTM", {"optional": "b h c p", "input_forget": 1}),
        ("LSTM", {"clip": 0.5, "optional": "lengths p"}),
        ("LSTM", {"dtype": F16, "optional": ""}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "Sigmoid", "ScaledTanh"],
                "activation_alpha": [0.3, 0.1, 0.9],
                "activation_beta": [0.4, 1.5],
            },
        ),
    ],
)
def test_variants(random, kind, arguments):
    check(*layer(random, kind, 6, "bidirectional", [(4, 3), (9, 2)], **arguments))


def test_float64(random):
    nodes, feeds, _, weights = layer(random, "LSTM", 6, "forward", [(4, 3)], F64, optional="b")

    def expected(feed):
        h = c = np.zeros((3, 6))
        for x in feed["x"]:
            sums = x @ weights["w"][0].T + h @ weights["r"][0].T + weights["b"].reshape(2, -1).sum(0)
            i, o, f, _ = np.split(1 / (1 + np.exp(-sums)), 4, axis=1)
            c = f * c + i * np.tanh(sums[:, 18:])
            h = o * np.tanh(c)
        return [h[None], c[None]]

    check(nodes, feeds, "last cell", weights, expected=expected)


def test_lengths_out_of_range(random):
    nodes, feeds, outputs, weights = layer(random, "LSTM", 6, "forward", [(4, 2)])
    ours = session(model(nodes, feeds, outputs, weights))
    for length in (5, -1):
        with pytest.raises(Exception, match=f"a sequence length is out of range .found {length}"):
            ours.run(None, feeds[0] | {"lengths": np.array([2, length], I32)})


@pytest.mark.parametrize("scales", [(2,), (2, 32)])
def test_dynamic_quantize_lstm(random, scales):
    weights = {
        name: random.integers(-63, 64, (2, rows, 32)).astype(np.int8) for name, rows in [("w", 5), ("r", 8)]
    }
    weights |= {
        "b": normal(random, 2, 64),
        "s": random.uniform(0.002, 0.005, scales).astype(F32),
        "z": np.zeros(scales, np.int8),
    }
    made = node(
        "DynamicQuantizeLSTM",
        "x w r b _ _ _ _ s z s z",
        "y",
        domain=MICROSOFT,
        hidden_size=8,
        direction="bidirectional",
    )
    check([made], [{"x": normal(random, steps, 2, 5)} for steps in (3, 6)], constants=weights, tolerance=2e-3)

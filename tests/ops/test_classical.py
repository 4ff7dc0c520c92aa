"""The numeric operators of ai.onnx.ml, against the CPU provider."""

import numpy as np
import pytest
from harness import F32, F64, I32, I64, check, compare, ints, model, node, normal, session

from onnx import numpy_helper

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def ml(op, inputs, outputs, **attributes):
    lists = {
        name: value.ravel().tolist() for name, value in attributes.items() if isinstance(value, np.ndarray)
    }
    return node(op, inputs, outputs, domain="ai.onnx.ml", **{**attributes, **lists})


def samples(random, dtype=F32, scale=1.0):
    return [{"x": normal(random, count, 4, dtype=dtype, scale=scale)} for count in (30, 1, 7)]


def check_all(nodes, feeds, **arguments):
    return check(nodes, feeds, " ".join(name for each in nodes for name in each.output), **arguments)


@pytest.mark.parametrize("dtype", [F32, F64, I32, I64])
def test_features(random, dtype):
    nodes = [ml("Normalizer", "x", norm, norm=norm) for norm in ("MAX", "L1", "L2")]
    nodes += [
        ml("Scaler", "x", "each", offset=normal(random, 4), scale=normal(random, 4)),
        ml("Scaler", "x", "alike", offset=[0.5], scale=[3.0]),
        ml("FeatureVectorizer", "x x x", "joined", inputdimensions=[4, 2, 6]),
        ml("ArrayFeatureExtractor", "x places", "taken"),
    ]
    if dtype != I32:
        nodes.append(ml("OneHotEncoder", "x", "hot", cats_int64s=[2, -1, 0]))
    feeds = samples(random, dtype, 3)
    feeds[0]["x"][3] = 0
    check_all(nodes, feeds, constants={"places": ints(3, 0, 3)})


def test_binarizer_and_imputer(random):
    feeds = samples(random)
    for feed in feeds:
        feed["holes"] = np.where(feed["x"] > 0, feed["x"], F32(np.nan))
        feed["counts"] = feed["x"].astype(I64)
    nodes = [
        ml("Binarizer", "x", "a", threshold=0.3),
        ml("Imputer", "holes", "b", imputed_value_floats=normal(random, 4), replaced_value_float=np.nan),
        ml("Imputer", "counts", "c", imputed_value_int64s=[2**60 + 1], replaced_value_int64=-1),
    ]
    check_all(nodes, feeds)


@pytest.mark.parametrize("count", [1, 2, 37])
def test_label_encoder(random, count):
    keys = random.permutation(np.arange(-20, 20))[:count]
    feeds = [{"i": random.integers(-25, 25, shape)} for shape in ((20, 9), (1, 1), (0, 2))]
    for feed in feeds:
        feed["f"] = np.where(feed["i"] > 22, np.nan, feed["i"] / 2).astype(F32)
    halves, floats, large = np.append(np.nan, keys[1:] / 2), normal(random, count), keys * 2**55
    nodes = [
        ml("LabelEncoder", "i", "a", keys_int64s=keys, values_floats=floats, default_float=9.0),
        ml("LabelEncoder", "f", "b", keys_floats=halves, values_int64s=large),
    ]

    def expected(feed):
        """The CPU provider misses a NaN key, against the specification."""
        matches = [np.isclose(feed["f"], key, equal_nan=True) for key in halves]
        return [np.select([feed["i"] == key for key in keys], floats, F32(9)), np.select(matches, large, -1)]

    check_all(nodes, feeds, expected=expected)


def test_label_encoder_with_tensors_takes_the_last_of_a_repeated_key():
    arrays = {"keys": np.array([3, 0.1, 3]), "values": ints(1, 2, 7), "default": ints(-4)}
    attributes = {f"{name}_tensor": numpy_helper.from_array(array) for name, array in arrays.items()}
    feeds = [{"x": np.array([0.1, 3, np.float32(0.1)], F64)}]
    proto = model([ml("LabelEncoder", "x", "y", **attributes)], feeds)
    proto.opset_import[-1].version = 4
    compare(proto, feeds, expected=lambda _: [ints(2, 7, -4)])


@pytest.mark.parametrize(("scores", "labels"), [(1, [4, 9]), (2, [4, 9]), (3, [7, 1, 5])])
def test_linear_models(random, scores, labels):
    weights = {"coefficients": normal(random, scores, 4, scale=0.05), "intercepts": np.full(scores, 0.5)}
    nodes = [
        ml("LinearRegressor", "x", f"r{t}", targets=scores, post_transform=t, **weights) for t in TRANSFORMS
    ]
    weights = {"coefficients": normal(random, scores, 4), "intercepts": normal(random, scores)}
    nodes += [
        ml(
            "LinearClassifier",
            "x",
            f"label{t} score{t}",
            classlabels_ints=labels,
            post_transform=t,
            **weights,
        )
        for t in TRANSFORMS[:-1]
    ]
    check_all(nodes, samples(random), tolerance=5e-4)


@pytest.mark.parametrize(
    ("kernel", "counts"),
    [("LINEAR", [2, 3]), ("POLY", [3, 1, 2]), ("RBF", [2, 4, 1, 3]), ("SIGMOID", [4, 1])],
)
def test_support_vector_machines(random, kernel, counts):
    total, pairs = sum(counts), len(counts) * (len(counts) - 1) // 2
    offset = 1000 if kernel == "RBF" else 0
    shared = {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "support_vectors": normal(random, total, 4) + offset,
    }
    regressor = {**shared, "n_supports": total, "coefficients": normal(random, total), "rho": [0.1]}
    classifier = {
        **shared,
        "vectors_per_class": counts,
        "classlabels_ints": [5, 2, 8, 3][: len(counts)],
        "coefficients": normal(random, len(counts) - 1, total),
        "rho": normal(random, pairs, scale=0.1),
    }
    nodes = [
        ml("SVMRegressor", "x", "value", **regressor),
        ml("SVMRegressor", "x", "inlier", one_class=1, **regressor),
        ml("SVMClassifier", "x", "a votes", **classifier),
        ml("SVMClassifier", "x", "b squashed", post_transform="LOGISTIC", **classifier),
        ml(
            "SVMClassifier",
            "x",
            "c chances",
            prob_a=normal(random, pairs),
            prob_b=normal(random, pairs),
            **classifier,
        ),
    ]
    check_all(nodes, [{"x": feed["x"] + offset} for feed in samples(random)])


@pytest.mark.parametrize("labels", [[3, 6], [3, 6, 1]])
def test_machines_without_support_vectors(random, labels):
    shared = {"rho": [0.2], "kernel_params": [0.0, 0.0, 0.0]}
    nodes = [
        ml("SVMRegressor", "x", "value", coefficients=normal(random, 4), **shared),
        ml(
            "SVMClassifier",
            "x",
            "label scores",
            classlabels_ints=labels,
            coefficients=normal(random, len(labels), 4),
            **shared,
        ),
    ]
    check_all(nodes, samples(random))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (ml("ArrayFeatureExtractor", "x places", "y"), "index is out of range"),
        (ml("OneHotEncoder", "x", "y", cats_int64s=[0], zeros=0), "category is unknown .found 1"),
        (ml("Scaler", "x", "y", offset=[1.0, 2.0], scale=[1.0, 2.0]), "does not fit the features"),
        (ml("LinearRegressor", "x", "y", coefficients=[1.0, 2.0, 3.0]), "cannot multiply"),
        (ml("LinearRegressor", "x", "y", coefficients=[1.0] * 4, targets=3), "do not make 3 rows"),
        (
            ml("SVMRegressor", "x", "y", coefficients=[1.0], rho=[0.0], n_supports=9, support_vectors=[1.0]),
            "9 rows",
        ),
    ],
    ids=lambda each: getattr(each, "op_type", ""),
)
def test_bad_operands(bad, message):
    feed = {"x": np.ones((2, 4), F32)}
    with pytest.raises(Exception, match=rf"\({bad.op_type}\).*{message}"):
        session(model([bad], [feed], constants={"places": ints(0, -1)})).run(None, feed)

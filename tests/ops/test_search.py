"""Operators whose output size depends on the data, and those that run on the host."""

import numpy as np
import pytest
from harness import F16, F32, I32, I64, Counting, check, ints, model, node, normal, session


@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -1}])
def test_compress(random, axis):
    feeds = [
        {"x": normal(random, 4, 5), "mask": random.random(length) < share}
        for length, share in ((4, 0.5), (3, 1), (30, 0.5), (4, 0), (0, 1))
    ]
    check([node("Compress", "x mask", "y", **axis)], feeds)


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [(F32, {}), (I64, {"sorted": 0}), (F32, {"axis": -1}), (np.int8, {"axis": 0, "sorted": 0})],
)
def test_unique(random, dtype, attributes):
    feeds = [
        {"x": random.integers(-spread, 1, shape).astype(dtype)}
        for shape, spread in (((9, 2), 1), ((2, 12), 1), ((30, 7), 50), ((1, 1), 3))
    ]
    check([node("Unique", "x", "y first inverse counts", **attributes)], feeds, "y first inverse counts")


@pytest.mark.parametrize(
    "x", [np.array([np.nan, 0.0, -np.inf, -0.0, -np.nan, -2], F16), np.array([2**63 + 1, 5, 5], np.uint64)]
)
def test_unique_of_odd_values(x):
    def expected(feed):
        return np.unique(feed["x"], return_counts=True)

    check([node("Unique", "x", "y _ _ counts")], [{"x": x}, {"x": x[:0]}], "y counts", expected=expected)


def detections(random, images, classes, count, most=4, overlap=0.3, score=0.2):
    return {
        "boxes": random.uniform(0, 9, (images, count, 4)).astype(F32),
        "scores": (random.integers(0, 9, (images, classes, count)) / 8).astype(F32),
        "most": ints(most),
        "overlap": np.array([overlap], F32),
        "score": np.array([score], F32),
    }


@pytest.mark.parametrize(
    ("operands", "centered"), [("most overlap score", 0), ("most overlap", 1), ("most _ score", 0), ("", 0)]
)
def test_non_max_suppression(random, operands, centered):
    cases = [(1, 1, 30), (2, 3, 50, 2**62), (2, 2, 9, 3, 0.1, 2), (1, 2, 7, -1), (1, 2, 0), (1, 1, 20, 3, 1)]
    nodes = [node("NonMaxSuppression", f"boxes scores {operands}".strip(), "y", center_point_box=centered)]
    check(nodes, [detections(random, *case) for case in cases])


def test_a_new_number_of_detections_needs_no_new_plan(random):
    nodes = [
        node("Sigmoid", "scores", "chances"),
        node("NonMaxSuppression", "boxes chances most overlap score", "found"),
        node("Gather", "found two", "places", axis=1),
        node("Gather", "boxes places", "y", axis=1),
    ]
    feeds = [detections(random, 1, 2, 40 + most, most) for most in range(2, 9)]
    counting = Counting()
    check(nodes, feeds, "y", {"two": I64(2)})
    assert counting.lowerings == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"overlap": np.array([2], F32)}, "iou_threshold is 2"),
        ({"boxes": np.ones((1, 3, 4), F32)}, "do not fit"),
    ],
)
def test_bad_detections(random, change, message):
    feeds = [detections(random, 1, 1, count) for count in (5, 6)]
    ours = check([node("NonMaxSuppression", " ".join(feeds[0]), "y", name="bad")], feeds)
    with pytest.raises(Exception, match=f"'bad'.*{message}"):
        ours.run(None, {**feeds[0], **change})


def gram_settings(random):
    grams = [random.permutation(list(np.ndindex(*[3] * length)))[: 2 * length] for length in (1, 2, 3)]
    return {
        "pool_int64s": np.concatenate([each.ravel() for each in grams]).tolist(),
        "ngram_counts": [0, 2, 10],
        "ngram_indexes": random.permutation(12).tolist(),
        "weights": random.uniform(1, 2, 12).tolist(),
    }


@pytest.mark.parametrize(
    ("mode", "shortest", "longest", "skips"), [("TF", 1, 3, 0), ("IDF", 2, 2, 2), ("TFIDF", 1, 3, 50)]
)
def test_tf_idf_vectorizer(random, mode, shortest, longest, skips):
    limits = {"min_gram_length": shortest, "max_gram_length": longest, "max_skip_count": skips}
    feeds = [{"x": random.integers(0, 4, shape).astype(I32)} for shape in ((3, 9), (14,), (2, 1), (2, 0))]
    check([node("TfIdfVectorizer", "x", "y", mode=mode, **limits, **gram_settings(random))], feeds)


@pytest.mark.parametrize("change", [{"ngram_counts": [0, 2, 99]}, {"ngram_indexes": [0]}, {"weights": [1.0]}])
def test_bad_pool(random, change):
    settings = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 0, **gram_settings(random)}
    feed = {"x": ints(0, 1, 2)}
    nodes = [node("TfIdfVectorizer", "x", "y", name="bad", mode="IDF", **{**settings, **change})]
    with pytest.raises(Exception, match=r"'bad'.*(does not fit|weights for)"):
        session(model(nodes, [feed])).run(None, feed)

"""Random operators, by their distributions. Seeds are fixed, and bounds are five standard errors or more."""

import math

import numpy as np
import pytest
from harness import F16, F32, F64, I32, model, node, normal, session

from onnx import TensorProto

COUNT = 40_000


def distance_from(cdf, samples):
    """Kolmogorov's statistic."""
    return abs(
        cdf(np.sort(samples.astype(F64).ravel())) - (np.arange(samples.size) + 0.5) / samples.size
    ).max()


@pytest.mark.parametrize("dtype", [F16, F32, F64])
def test_distributions(dtype):
    feed = {"x": np.zeros((2, COUNT // 2), dtype)}
    nodes = [
        node("RandomUniformLike", "x", "u", low=-1.0, high=3.0, seed=1.0),
        node("RandomNormalLike", "x", "n", mean=2.0, scale=0.5, seed=1.0),
    ]
    uniform, gaussian = session(model(nodes, [feed], "u n")).run(None, feed)
    assert {(each.dtype, each.shape) for each in (uniform, gaussian)} == {(feed["x"].dtype, feed["x"].shape)}
    assert uniform.min() >= -1 and uniform.max() < 3
    assert distance_from(lambda u: (u + 1) / 4, uniform) < 0.014
    assert distance_from(np.vectorize(lambda n: math.erfc((2 - n) * math.sqrt(2)) / 2), gaussian) < 0.014
    assert abs(np.corrcoef(uniform.ravel(), gaussian.ravel())[0, 1]) < 0.03
    if dtype == F64:
        assert (uniform != uniform.astype(F32)).mean() > 0.99


@pytest.mark.parametrize("seed", [{}, {"seed": 4.0}])
def test_each_run_is_new_and_a_seed_repeats_them(seed):
    nodes = [node("RandomUniform", "", name, shape=[3, 20], dtype=TensorProto.FLOAT, **seed) for name in "ab"]
    proto = model(nodes, [{}], "a b")
    first, second = (
        np.array([ours.run(None, {}) for _ in range(4)]) for ours in (session(proto), session(proto))
    )
    assert first.shape == (4, 2, 3, 20)
    assert len({each.tobytes() for each in first.reshape(8, -1)}) == 8
    assert np.array_equal(first, second) == bool(seed)


def test_bernoulli():
    chances = np.array([0, 0.1, 0.75, 1], F32)
    feed = {"p": np.tile(chances, (COUNT, 1))}
    (y,) = session(model([node("Bernoulli", "p", "y", dtype=TensorProto.BOOL, seed=2.0)], [feed])).run(
        None, feed
    )
    assert y.dtype == bool and not y[:, 0].any() and y[:, 3].all()
    np.testing.assert_allclose(y.mean(0), chances, atol=0.012)


def test_multinomial(random):
    feeds = [{"x": normal(random, 3, classes) + 200} for classes in (1, 2, 5, 7, 8)]
    for feed in feeds[2:]:
        feed["x"][[0, 1, 2], [0, 2, -1]] = -np.inf
    ours = session(model([node("Multinomial", "x", "y", sample_size=COUNT, seed=3.0)], feeds))
    for feed in feeds:
        (y,) = ours.run(None, feed)
        assert (y.dtype, y.shape) == (I32, (3, COUNT))
        chances = np.exp(feed["x"] - 200) / np.exp(feed["x"] - 200).sum(1, keepdims=True)
        found = np.array([np.bincount(row, minlength=chances.shape[1]) for row in y]) / COUNT
        np.testing.assert_allclose(found, chances, atol=0.013)
        assert not found[chances == 0].any()
    with pytest.raises(Exception, match=r"not \[batch, classes\]"):
        ours.run(None, {"x": np.ones((3, 0), F32)})


def test_dropout(random):
    x = normal(random, COUNT)

    def feed(ratio, trains):
        return {"x": x, "ratio": np.array(ratio, F32), "trains": np.array(trains)}

    ours = session(model([node("Dropout", "x ratio trains", "y mask", seed=5)], [feed(0, True)], "y mask"))
    for ratio, trains in ((0.25, True), (0.25, False), (0, True), (0.9, True)):
        y, mask = ours.run(None, feed(ratio, trains))
        assert abs(mask.mean() - (1 - ratio * trains)) <= 0.012 * bool(ratio * trains)
        np.testing.assert_allclose(y, x * mask / (1 - ratio * trains), rtol=1e-6)
    with pytest.raises(Exception, match=r"ratio is 1, outside"):
        ours.run(None, feed(1, True))


def test_neighbouring_normals_are_independent():
    feed = {"x": np.zeros((20001, 3), F32)}
    y = session(model([node("RandomNormalLike", "x", "y", seed=3.0)], [feed])).run(None, feed)[0].ravel()
    for power in (1, 2):
        assert abs(np.corrcoef(y[:-1] ** power, y[1:] ** power)[0, 1]) < 0.02

"""Real models: each is one partition, matches the CPU provider, and takes new shapes without lowering again.

The large ones run only from the folder that ORT_MLX_MODELS names; export_models.sh fills it.
"""

import harness
import model_files
import numpy as np
import pytest
from harness import F32, I32, I64, Counting, ints, normal, partitions
from model_files import is_drawn

from onnx import helper

pytestmark = pytest.mark.download

PIPER = "en_US-ljspeech-medium.onnx"
KOKORO_PITCH = "/encoder/F0_proj/Conv_output_0"
KOKORO_SOURCE = "/decoder/decoder/generator/Concat_3_output_0"
KOKORO_SPECTRUM = "/decoder/decoder/generator/conv_post/Conv_output_0"
ROUNDING = ("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "Round")
# "The quick brown fox jumps over the lazy dog."
PHONEMES = "41 59 3 23 35 120 74 23 3 15 88 120 14 100 26 3 19 120 51 122 23 31 3 17 108 120 102 25 28 31 3"
PHONEMES += " 121 27 100 34 60 3 41 59 3 24 120 18 74 38 21 3 17 120 51 122 66 10"
# "HELLO", for the readers of text.
LETTERS = """
#...#.#####.#.....#......###.
#...#.#.....#.....#.....#...#
#...#.#.....#.....#.....#...#
#####.####..#.....#.....#...#
#...#.#.....#.....#.....#...#
#...#.#.....#.....#.....#...#
#...#.#####.#####.#####..###.
"""


@pytest.fixture
def load(pytestconfig):
    return lambda name: model_files.load(name, pytestconfig.cache.mkdir("wheels"))


def relative_error(actual, wanted):
    """The largest difference, as a share of the largest magnitude."""
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
    assert np.isfinite(wanted).all()
    return np.abs(actual - wanted).max(initial=0) / np.abs(wanted).max(initial=1e-30)


class Pair:
    """A model on both providers. Ours gets the graph that ONNX Runtime has optimized, as users' does."""

    def __init__(self, proto):
        self.ours, self.theirs = harness.session(proto, optimize=True), harness.reference(proto)
        assert partitions(self.ours) == 1
        self.lowerings = []

    def run(self, feed):
        counting = Counting()
        results = self.ours.run(None, feed)
        self.lowerings.append(counting.lowerings)
        return results, self.theirs.run(None, feed)

    def compare(self, feed, tolerance=1e-4):
        """Returns our outputs."""
        results, expected = self.run(feed)
        for output, actual, wanted in zip(self.ours.get_outputs(), results, expected, strict=True):
            assert relative_error(actual, wanted) <= tolerance, output.name
        return results

    def assert_settled(self, after):
        """The runs from `after` on found plans for their shapes."""
        assert len(self.lowerings) > after
        assert not any(self.lowerings[after:]), f"segments lowered by each run: {self.lowerings}"


def errors_between_roundings(proto, feed):
    """A rounding that falls the other way moves a value by a whole step, and that grows from layer to layer.

    So each node that rounds gets its operand from the CPU provider. Returns the errors of those
    operands as we computed them, and of the outputs.
    """
    rounders = [each for each in proto.graph.node if each.op_type in ROUNDING and each.input[0] not in feed]
    operands = sorted({each.input[0] for each in rounders})
    proto.graph.output.extend(map(helper.make_empty_tensor_value_info, operands))
    names = [each.name for each in proto.graph.output]
    expected = dict(zip(names, harness.reference(proto).run(None, feed), strict=True))
    for each in rounders:
        each.input[0] += " given"
    given = {f"{name} given": expected[name] for name in operands}
    proto.graph.input.extend(harness.tensor(name, F32, value.shape) for name, value in given.items())
    results = harness.session(proto, optimize=True).run(None, feed | given)
    return {name: relative_error(actual, expected[name]) for name, actual in zip(names, results, strict=True)}


def phonemes(count):
    """The first `count`, between Piper's marks for start, gap and end, and with its noise off."""
    ids = [1, 0, *(each for phoneme in PHONEMES.split()[:count] for each in (int(phoneme), 0)), 2]
    return {"input": ints(*ids)[None], "input_lengths": ints(len(ids)), "scales": np.array([0, 1, 0], F32)}


def page(batch, height, width):
    """Dark letters on white, from -1 to 1, at another place in each image."""
    ink = np.array([[mark == "#" for mark in row] for row in LETTERS.split()]).repeat(4, 0).repeat(4, 1)
    images = np.ones((batch, 3, height, width), F32)
    for i, image in enumerate(images):
        top, left = (height - ink.shape[0]) // 2, 8 + 4 * i
        image[:, top : top + ink.shape[0], left : left + ink.shape[1]] -= 2 * ink
    return images


def test_minilm_quantized(load, random):
    """With itself, optimized and not, the CPU provider correlates as little as 0.992."""
    proto = load("minilm_quantized.onnx")
    pair = Pair(proto)
    for batch, length in ((1, 7), (3, 20), (2, 33), (4, 12)):
        ids = random.integers(2000, 9000, (batch, length))
        ids[:, 0], ids[:, -1] = 101, 102
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        (actual,), (wanted,) = pair.run(feed)
        assert actual.shape == wanted.shape
        assert np.corrcoef(actual.ravel(), wanted.ravel())[0, 1] > 0.97
    pair.assert_settled(after=2)
    assert max(errors_between_roundings(proto, feed).values()) < 1e-4


def test_piper(load):
    pair = Pair(load(PIPER))
    for count in (5, 10, 7, 3):
        (sound,) = pair.compare(phonemes(count), 2e-3)
        assert np.abs(sound).max() > 0.1
    pair.assert_settled(after=2)
    noisy = {**phonemes(3), "scales": np.array([0.667, 1, 0], F32)}
    first, second = (pair.ours.run(None, noisy)[0] for _ in range(2))
    assert relative_error(first, second) > 0.01


def test_silero_hears_piper(load):
    spoken = harness.reference(load(PIPER)).run(None, phonemes(15))[0].ravel()
    pair = Pair(load("silero_vad.onnx"))
    for rate, step, context in ((16000, 512, 64), (8000, 256, 32)):
        sound = np.interp(np.arange(0, len(spoken), 22050 / rate), np.arange(len(spoken)), spoken)
        channels = np.stack([sound, np.zeros_like(sound)]).astype(F32)
        state, chances, start = np.zeros((2, 2, 128), F32), [], len(pair.lowerings)
        for at in range(0, len(sound) - step - context, step):
            frame = np.ascontiguousarray(channels[:, at : at + step + context])
            chance, state = pair.compare({"input": frame, "state": state, "sr": np.array(rate, I64)}, 1e-3)
            chances.append(chance.ravel())
        speech, silence = np.max(chances, axis=0)
        assert speech > 0.9 and silence < 0.5
        pair.assert_settled(after=start + 1)


def test_rapidocr_finds_text(load):
    pair = Pair(load("PP-OCRv6_det_small.onnx"))
    for shape in ((1, 96, 160), (1, 128, 192), (1, 160, 224)):
        (chances,) = pair.compare({"x": page(*shape)}, 2e-3)
        assert chances[0, 0, shape[1] // 2, 60] > 0.5 > chances[0, 0, 4, -4]
    pair.assert_settled(after=1)


def test_rapidocr_reads_text(load):
    proto = load("PP-OCRv6_rec_small.onnx")
    (characters,) = (each.value.splitlines() for each in proto.metadata_props if each.key == "character")
    pair = Pair(proto)
    for batch, width in ((1, 160), (2, 200), (3, 168)):
        (chances,) = pair.compare({"x": page(batch, 48, width)}, 2e-3)
        best = chances[0].argmax(-1)
        read = best[(best > 0) & (np.diff(best, prepend=0) != 0)]
        assert "".join([*characters, ""][each - 1] for each in read) == "HELLO"
    pair.assert_settled(after=2)


def test_rapidocr_tells_which_way_is_up(load):
    pair = Pair(load("ch_ppocr_mobile_v2.0_cls_mobile.onnx"))
    for batch in (1, 2, 5):
        pair.compare({"x": page(batch, 48, 192)}, 1e-3)
    pair.assert_settled(after=2)


def test_magika(load, random):
    pair = Pair(load("magika.onnx"))
    with open(__file__, "rb") as file:
        source = np.frombuffer(file.read(2048), np.uint8)
    for batch in (1, 2, 3):
        files = np.vstack([source, random.integers(0, 257, (batch - 1, 2048))]).astype(I32)
        pair.compare({"bytes": files}, 1e-3)
    pair.assert_settled(after=2)


def kokoro_feed(random, count):
    ids = ints(0, *random.integers(43, 69, count), 0)[None]
    return {"input_ids": ids, "style": normal(random, 1, 256, scale=0.1), "speed": np.array([2], F32)}


def test_kokoro(load, random):
    """The phase of its harmonic source is chaotic, so both providers get the CPU provider's source.

    Pitch, from which the source is made, and all that follows the source are compared.
    """
    proto, inside = load("kokoro.onnx"), [KOKORO_PITCH, KOKORO_SOURCE, KOKORO_SPECTRUM]
    proto.graph.output.extend(map(helper.make_empty_tensor_value_info, inside))
    original = harness.reference(proto)
    for each in proto.graph.node:
        if KOKORO_SOURCE in each.input[:1]:
            each.input[0] = "source"
    proto.graph.input.append(harness.tensor("source", F32, [1, None, None]))
    pair = Pair(proto)
    for count in (4, 9, 6):
        feed = kokoro_feed(random, count)
        if is_drawn(proto):
            feed["speed"] *= 5
        (source,) = original.run([KOKORO_SOURCE], feed)
        # Drawn weights make a flat source, whose normalization is all rounding error.
        feed["source"] = normal(random, *source.shape) if is_drawn(proto) else source
        (sound, pitch, made, spectrum), expected = pair.run(feed)
        assert relative_error(pitch, expected[1]) < 1e-3
        assert relative_error(spectrum, expected[3]) < 1e-2
        assert sound.shape == expected[0].shape
        assert is_drawn(proto) or relative_error(sound, expected[0]) < 1e-2  # drawn ones overflow
        magnitudes = slice(made.shape[1] // 2)  # the phases follow them
        assert relative_error(made[:, magnitudes], expected[2][:, magnitudes]) < 0.1
    pair.assert_settled(after=2)


def test_kokoro_quantized(load, random):
    """Without a voice the sound is chaotic noise, so of a whole run only the length is compared."""
    proto = load("kokoro_quantized.onnx")
    pair = Pair(proto)
    for count in (4, 9, 6):
        (actual,), (wanted,) = pair.run(feed := kokoro_feed(random, count))
        assert actual.size == pytest.approx(wanted.size, rel=0.15)
        assert np.isfinite(actual).all()
    pair.assert_settled(after=2)
    errors = errors_between_roundings(proto, feed)
    del errors[KOKORO_SOURCE]
    assert max(errors.values()) < 1e-3


def test_detr(load, random):
    proto = load("detr.onnx")
    pair = Pair(proto)
    tolerance = 1e-4 if is_drawn(proto) else 2e-3  # with drawn weights the image moves the outputs by 1%
    for batch, height, width in ((1, 160, 224), (2, 200, 136), (2, 131, 250)):
        pair.compare({"pixel_values": normal(random, batch, 3, height, width)}, tolerance)
    pair.assert_settled(after=2)


def test_vit(load, random):
    pair = Pair(load("vit.onnx"))
    for batch in (1, 2, 3):
        pair.compare({"pixel_values": normal(random, batch, 3, 224, 224)})
    pair.assert_settled(after=2)


def test_whisper(load, random):
    """The merged decoder takes one branch for the prompt, and the other for each token after it."""
    features = {"input_features": normal(random, 1, 80, 3000, scale=0.5)}
    (heard,) = Pair(load("whisper_encoder.onnx")).compare(features, 1e-3)
    pair = Pair(load("whisper_decoder.onnx"))
    pasts = [each.name.replace("present", "past_key_values") for each in pair.ours.get_outputs()[1:]]
    feed = {name: np.zeros((1, 6, 0, 64), F32) for name in pasts}
    feed |= {"input_ids": ints(50258, 50259, 50359, 50363)[None], "encoder_hidden_states": heard}
    for step in range(6):
        feed["use_cache_branch"] = np.array([step > 0])
        logits, *presents = pair.compare(feed, 1e-3)
        # The cached branch returns the encoder's keys and values empty.
        feed |= {name: value for name, value in zip(pasts, presents, strict=True) if value.size}
        feed["input_ids"] = logits[:, -1:].argmax(-1)
    pair.assert_settled(after=2)


def test_gpt2(load):
    proto = load("gpt2.onnx")
    pair = Pair(proto)
    pasts = [each.name.replace("present", "past_key_values") for each in pair.ours.get_outputs()[1:]]
    feed = {name: np.zeros((1, 12, 0, 64), F32) for name in pasts}
    ids, seen, said = ints(16, 11, 362, 11, 513, 11)[None], 0, []  # "1, 2, 3,"
    for _ in range(6):
        positions = np.arange(seen, seen := seen + ids.size)[None]
        feed |= {"input_ids": ids, "position_ids": positions, "attention_mask": np.ones((1, seen), I64)}
        logits, *presents = pair.compare(feed)
        feed |= dict(zip(pasts, presents, strict=True))
        ids = logits[:, -1:].argmax(-1)
        said.append(ids.item())
    assert is_drawn(proto) or said[:4] == [604, 11, 642, 11]  # " 4, 5,"
    pair.assert_settled(after=2)

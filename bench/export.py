"""Exports the architectures of width.py as skeletons: `python export.py [NAME ...]`.

It needs torch, timm, transformers and onnxscript. Nothing is downloaded, as the weights are drawn.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import skeleton
import timm
import torch
import transformers
from workloads import SKELETONS

Made = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def from_timm(name: str, side: int = 224) -> Made:
    return timm.create_model(name), {"x": torch.randn(2, 3, side, side)}


def tokens() -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 9000, (2, 128))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def deberta() -> Made:
    """deberta-v3-small, with a smaller vocabulary."""
    config = transformers.DebertaV2Config(
        vocab_size=30000,
        hidden_size=768,
        num_hidden_layers=6,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
    )
    return transformers.DebertaV2Model(config), tokens()


def wav2vec2() -> Made:
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config())
    return model, {"input_values": torch.randn(2, 80000)}


def segformer() -> Made:
    model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=19))
    return model, {"pixel_values": torch.randn(2, 3, 512, 512)}


# The name ends with the exporter.
MODELS: dict[str, Callable[[], Made]] = {
    "convnext-legacy": lambda: from_timm("convnext_tiny"),
    "efficientnet-dynamo": lambda: from_timm("efficientnet_b0"),
    "mobilenet-legacy": lambda: from_timm("mobilenetv3_large_100"),
    "deberta-legacy": deberta,
    "t5-encoder-dynamo": lambda: (transformers.T5EncoderModel(transformers.T5Config()), tokens()),
    "swin-dynamo": lambda: from_timm("swin_tiny_patch4_window7_224"),
    "wav2vec2-legacy": wav2vec2,
    "segformer-dynamo": segformer,
}


def export(name: str, path: Path) -> None:
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    for parameter in model.parameters():  # or the exporters would merge those that start equal
        parameter.data += 0.01 * torch.randn_like(parameter)
    varying = {key: {0: "batch"} | ({1: "length"} if each.ndim == 2 else {}) for key, each in inputs.items()}
    dynamo = name.endswith("dynamo")
    sizes = {"dynamic_shapes" if dynamo else "dynamic_axes": varying}
    torch.onnx.export(
        model.eval(),
        (),
        path,
        kwargs=inputs,
        input_names=list(inputs),
        opset_version=18,
        dynamo=dynamo,
        **sizes,
    )


if __name__ == "__main__":
    for chosen in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            export(chosen, Path(folder, "model.onnx"))
            skeleton.strip(Path(folder, "model.onnx"), SKELETONS / f"{chosen}.onnx.xz")

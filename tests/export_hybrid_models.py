"""`python export_hybrid_models.py FOLDER` puts the exports of test_hybrid_models.py into FOLDER/hybrid.

They are Qwen3.5 with four layers and drawn weights, each with the logits that transformers gives.
Run it in a virtual environment of its own, after `pip install onnxruntime-genai onnx_ir torch transformers`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

VOCABULARY = 500  # the builder takes any layer of this width for the head
TEXT = {
    **{"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2},
    **{"num_hidden_layers": 4, "hidden_size": 128, "initializer_range": 0.06},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 1024},
    **{"linear_num_key_heads": 2, "linear_key_head_dim": 32},
    **{"linear_num_value_heads": 4, "linear_value_head_dim": 32},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25},
        **{"mrope_interleaved": True, "mrope_section": [3, 3, 2]},
    },
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
DELTA_NET = "linear_attn_op=gated_delta_net"
# For each family its sizes, and for each of its exports the precision, the provider and options.
FAMILIES = {
    "Qwen3_5": (
        {"intermediate_size": 256},
        {
            "linear-attention": ("fp32", "cpu"),
            "gated-delta-net": ("fp16", "cuda", DELTA_NET),
            "paged": ("fp16", "cuda", DELTA_NET, "use_paged_attention=true"),
        },
    ),
    "Qwen3_5Moe": (EXPERTS, {"moe": ("fp32", "cpu"), "qmoe": ("int4", "cpu")}),
}


def save_checkpoint(family, sizes, folder):
    """Gives two sequences of tokens, and their logits."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(text_config=TEXT | sizes, vision_config=VISION)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    tokens = torch.randint(3, VOCABULARY, (2, 90))
    with torch.no_grad():
        return {"tokens": tokens.numpy(), "logits": model(input_ids=tokens).logits.numpy()}


def main(folder):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for family, (sizes, exports) in FAMILIES.items():
        with tempfile.TemporaryDirectory() as work:
            reference = save_checkpoint(family, sizes, work)
            for name, (precision, provider, *options) in exports.items():
                command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", work]
                command += ["-c", Path(work, "cache"), "-o", folder / name, "-p", precision, "-e", provider]
                subprocess.run([*command, "--extra_options", "hf_token=false", *options], check=True)
                np.savez(folder / name / "reference.npz", **reference)


if __name__ == "__main__":
    main(Path(sys.argv[1], "hybrid"))

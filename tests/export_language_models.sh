#!/usr/bin/env bash
# export_language_models.sh FOLDER: puts the exports of test_genai.py into FOLDER/genai.
# Run it in a virtual environment of its own, after `pip install onnxruntime-genai onnx_ir torch transformers`.
set -euo pipefail
export ORT_DISABLE_TELEMETRY=1
folder=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

export_model() {
  python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -c "$work" \
    -o "$folder/genai/$1" -p "$2" -e "$3" --extra_options hf_token=false "${@:4}"
}

export_model int4-cpu int4 cpu
export_model int4-webgpu int4 webgpu
export_model int4-cuda int4 cuda
export_model int4-paged int4 cuda use_paged_attention=true
export_model bf16-cuda bf16 cuda

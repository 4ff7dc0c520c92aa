#!/usr/bin/env bash
# export_models.sh FOLDER: puts the large models of test_models.py into FOLDER.
# Run it in a virtual environment of its own, after `pip install optimum-onnx timm onnxruntime`.
set -euo pipefail
export ORT_DISABLE_TELEMETRY=1
folder=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$folder"

export_model() { optimum-cli export onnx --model "$2" --task "$3" "$work/$1"; }

export_model detr facebook/detr-resnet-50 object-detection
mv "$work/detr/model.onnx" "$folder/detr.onnx"
export_model vit google/vit-base-patch16-224 image-classification
mv "$work/vit/model.onnx" "$folder/vit.onnx"
export_model whisper openai/whisper-tiny automatic-speech-recognition-with-past
mv "$work/whisper/encoder_model.onnx" "$folder/whisper_encoder.onnx"
mv "$work/whisper/decoder_model_merged.onnx" "$folder/whisper_decoder.onnx"
export_model gpt2 distilbert/distilgpt2 text-generation-with-past
mv "$work/gpt2/model.onnx" "$folder/gpt2.onnx"

hf download onnx-community/Kokoro-82M-v1.0-ONNX onnx/model.onnx onnx/model_quantized.onnx --local-dir "$work/kokoro"
mv "$work/kokoro/onnx/model.onnx" "$folder/kokoro.onnx"
mv "$work/kokoro/onnx/model_quantized.onnx" "$folder/kokoro_quantized.onnx"

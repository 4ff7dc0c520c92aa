"""Sentence embeddings with sentence-transformers: pip install 'sentence-transformers[onnx]'."""

import onnxruntime_ep_mlx as mlx_ep
from sentence_transformers import SentenceTransformer

mlx_ep.register_execution_provider_library()
# Without `provider`, it takes the first of ONNX Runtime's built-in providers.
settings = {"provider": mlx_ep.EP_NAME, "file_name": "onnx/model.onnx"}
model = SentenceTransformer("Xenova/all-MiniLM-L6-v2", device="cpu", backend="onnx", model_kwargs=settings)
sentences = ["A fast GPU", "A quick graphics card", "A bowl of soup"]
query, near, far = model.encode(sentences, normalize_embeddings=True)
print(f"near {query @ near:.2f}, far {query @ far:.2f}")

"""Sentence embeddings with fastembed: pip install fastembed."""

import onnxruntime_ep_mlx as mlx_ep
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

NAME = "Xenova/all-MiniLM-L6-v2"  # fastembed's own models need no add_custom_model

TextEmbedding.add_custom_model(NAME, PoolingType.MEAN, True, ModelSource(hf=NAME), dim=384)
model = TextEmbedding(NAME, providers=mlx_ep.providers())
query, near, far = model.embed(["A fast GPU", "A quick graphics card", "A bowl of soup"])
print(f"near {query @ near:.2f}, far {query @ far:.2f}")

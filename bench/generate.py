"""Times real generation through onnxruntime-genai: a growing context, with genai's sampling included.

    python generate.py FOLDER [--runners mlx,cuda,cuda-graph]

`mlx` is `genai_model(FOLDER)`. The others are genai's own CUDA provider, without and with its CUDA
graph, and need the onnxruntime-genai-cuda package. Each runner has a process of its own.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime_genai as og

PROMPT = "Write a long story about a lighthouse keeper who finds a message in a bottle."


def load(folder: Path, runner: str) -> og.Model:
    if runner == "mlx":
        import onnxruntime_ep_mlx

        return onnxruntime_ep_mlx.genai_model(folder)
    config = og.Config(str(folder))
    config.clear_providers()
    config.append_provider("cuda")
    config.set_provider_option("cuda", "enable_cuda_graph", str(int(runner == "cuda-graph")))
    return og.Model(config)


def generate(model: og.Model, tokens: int) -> dict:
    """The mean covers every token after the first, also those at which a graph is recorded."""
    tokenizer, settings = og.Tokenizer(model), og.GeneratorParams(model)
    prompt = tokenizer.encode(PROMPT)
    length = len(prompt) + 1 + tokens
    settings.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = og.Generator(model, settings)
    times = [time.perf_counter()]
    generator.append_tokens(prompt)
    for _ in range(1 + tokens):
        generator.generate_next_token()
        generator.get_next_tokens()
        times.append(time.perf_counter())
    first, *rest = np.diff(times) * 1e3
    return {"first_token_ms": first, "median_ms": np.median(rest), "mean_ms": np.mean(rest)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runners", default="mlx,cuda,cuda-graph")
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()
    runners = options.runners.split(",")
    if len(runners) > 1:
        for runner in runners:
            subprocess.run([sys.executable, *sys.argv, "--runners", runner], check=True)
        return
    model = load(options.folder, runners[0])
    generate(model, 16)
    print(json.dumps({"runner": runners[0], **generate(model, options.tokens)}))


if __name__ == "__main__":
    main()

"""How the time and memory up to a first result grow with the nodes of a graph.

python bench/growth.py [FORM...] [--nodes 12500 50000] [--cpu-provider]
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_mlx as mlx_ep

from onnx import TensorProto, helper, numpy_helper

WIDTH = 16
# The operator, the shape of each node's own constant, and whether the nodes are summed in place of chained.
FORMS = {
    "chain": ("Tanh", None, False),
    "constants": ("Add", (WIDTH,), False),
    "products": ("MatMul", (WIDTH, WIDTH), False),
    "sum": ("Mul", (), True),
    "summed-products": ("MatMul", (WIDTH, WIDTH), True),
}


def model_of(form: str, count: int) -> bytes:
    op, shape, is_summed = FORMS[form]
    random, names = np.random.default_rng(0), [f"x{i}" for i in range(count + 1)]
    nodes, constants = [], []
    for i in range(count):
        operands = [names[0 if is_summed else i]]
        if shape is not None:
            operands.append(f"c{i}")
            values = random.random(shape) * 2 / WIDTH
            constants.append(numpy_helper.from_array(np.asarray(values, np.float32), f"c{i}"))
        nodes.append(helper.make_node(op, operands, [names[i + 1]]))
    nodes.append(helper.make_node("Sum", names[1:] if is_summed else names[-1:], ["y"]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", WIDTH]) for name in ("x0", "y"))
    graph = helper.make_graph(nodes, form, [x], [y], constants)
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return bytes(proto.SerializeToString())


def measure(model: bytes, on_cpu_provider: bool) -> str:
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    start = time.perf_counter()
    session = (ort.InferenceSession if on_cpu_provider else mlx_ep.InferenceSession)(model, settings)
    loaded = time.perf_counter()
    session.run(None, {"x0": np.ones((32, WIDTH), np.float32)})
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000
    return f"{loaded - start:6.2f} s to load {time.perf_counter() - loaded:6.2f} s to run {megabytes:5} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=FORMS, help=", ".join(FORMS))
    parser.add_argument("--nodes", nargs="+", type=int, default=[12_500, 50_000])
    parser.add_argument("--cpu-provider", action="store_true", help="shows ONNX Runtime's own share")
    options = parser.parse_args()
    for form in options.forms:
        for count in options.nodes:
            with ProcessPoolExecutor(1) as builder, ProcessPoolExecutor(1) as fresh:
                model = builder.submit(model_of, form, count).result()
                figures = fresh.submit(measure, model, options.cpu_provider).result()
            print(f"{form:16} {count:7} nodes {figures}", flush=True)


if __name__ == "__main__":
    main()

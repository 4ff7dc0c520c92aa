"""How a case of operators.py is written."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from onnx import NodeProto, helper, parser

F16, F32 = np.float16, np.float32
OPSET = 18
MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Drawn:
    """A tensor that is drawn when it is needed: normal floats, or with `below` uniform numbers."""

    shape: tuple[int, ...]
    dtype: type = F32
    below: float = 0
    scale: float = 1
    constant: bool = False
    boxes: bool = False  # each row ascends, so that it is two corners

    def draw(self, seed: int) -> np.ndarray:
        pool = numbers(uniform=self.below > 0)
        values = np.resize(pool[seed:], self.shape) * F32(self.below or self.scale)
        if self.boxes:
            values.sort()
        return values > 1 if self.dtype is bool else values.astype(self.dtype, copy=False)


@cache
def numbers(uniform: bool) -> np.ndarray:
    random = np.random.default_rng(0)
    return (random.random(2**23) * 0.99999).astype(F32) if uniform else random.standard_normal(2**23, F32)


Operand = Drawn | np.ndarray | None  # an array is a constant


@dataclass(frozen=True)
class Case:
    name: str
    operands: tuple[Operand, ...]  # x0, x1, ...
    nodes: tuple[NodeProto, ...]  # the last gives the results
    opset: int = OPSET


def x(*shape: int, dtype: type = F32) -> Drawn:
    return Drawn(shape, dtype)


def weight(*shape: int, dtype: type = F32) -> Drawn:
    return Drawn(shape, dtype, scale=0.03, constant=True)


def indices(below: int, *shape: int) -> Drawn:
    return Drawn(shape, np.int64, below)


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def case(name: str, *operands: Operand, outputs: int = 1, opset: int = OPSET, **attributes: Any) -> Case:
    """One node. The name begins with its operator."""
    inputs = [f"x{i}" if each is not None else "" for i, each in enumerate(operands)]
    node = helper.make_node(name.partition("-")[0], inputs, [f"y{i}" for i in range(outputs)], **attributes)
    return Case(name, operands, (node,), opset)


def contrib(name: str, *operands: Operand, **settings: Any) -> Case:
    return case(name, *operands, domain=MICROSOFT, **settings)


def program(name: str, lines: list[str], *operands: Operand) -> Case:
    """Nodes in ONNX's text form."""
    return Case(name, operands, tuple(map(parser.parse_node, lines)))

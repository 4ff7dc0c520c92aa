"""Finds how a decoder divides among ranks, from its structure alone.

A block is a set of products that widen, nodes that treat each head or column on its own, and one
product that narrows again. Each rank takes a share of the first products' columns and of the last
one's rows, so the ranks' results add up to the block's.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import helper, numpy_helper

PRODUCTS = {"MatMul", "MatMulNBits"}
ELEMENTWISE = {"Add", "Mul", "Sigmoid", "Tanh", "Relu", "Cast", "Identity"}
ELEMENTWISE |= {"Gelu", "FastGelu", "BiasGelu", "QuickGelu"}
NORMS = {f"{skip}{kind}LayerNormalization" for skip in ("", "Skip") for kind in ("", "Simplified")}
HEAD_AXES = {"GroupQueryAttention": 1, "PagedAttention": 2}  # of their caches
# After query, key, value and the caches, these operands are the same for every head.
SHARED_OPERANDS = {
    "GroupQueryAttention": {*range(5, 10), 14, 15, 16},
    "PagedAttention": {*range(5, 11), 12, 13, 16},
}

Needs = list[tuple[str, tuple[int, ...]]]  # values that must be split, and their parts


class Cut(NamedTuple):
    """The axis consists of parts in these proportions, and a rank takes its share of each."""

    axis: int
    parts: tuple[int, ...] = (1,)


class Unfit(ValueError):
    def __init__(self, node: Any, reason: str) -> None:
        super().__init__(f"node '{node.name or node.output[0]}' ({node.op_type}): {reason}")


def attribute(node: Any, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def operand(node: Any, index: int) -> str:
    return str(node.input[index]) if index < len(node.input) else ""


@dataclass
class Block:
    """What changes in a rank's model. Nodes go by their first output."""

    last: Any
    is_attention: bool = False
    cuts: dict[tuple[str, int], Cut] = field(default_factory=dict)  # by node and operand
    divided: list[tuple[str, str]] = field(default_factory=list)  # nodes and their attributes
    resized: dict[str, list[int]] = field(default_factory=dict)  # nodes and their new second operands
    caches: dict[str, int] = field(default_factory=dict)  # the axis of their heads
    inner: set[str] = field(default_factory=set)  # the values of which a rank has a share
    by_head: set[str] = field(default_factory=set)  # those that have a row for each head instead
    nodes: list[Any] = field(default_factory=list)


class Planner:
    def __init__(self, graph: Any, ranks: int) -> None:
        self.graph, self.ranks = graph, ranks
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.constants = {name: tuple(tensor.dims) for name, tensor in self.weights.items()}
        self.producers = {name: node for node in graph.node for name in node.output}
        self.users = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.users[name].append(node)
            if node.op_type == "Constant" and attribute(node, "value") is not None:
                self.constants[node.output[0]] = tuple(attribute(node, "value").dims)

    def is_product(self, node: Any) -> bool:
        if node is None or node.op_type not in PRODUCTS or node.input[1] not in self.weights:
            return False
        return node.op_type == "MatMulNBits" or len(self.constants[node.input[1]]) == 2

    def sizes(self, product: Any) -> tuple[int, int]:
        if product.op_type == "MatMul":
            rows, columns = self.constants[product.input[1]]
            return rows, columns
        return attribute(product, "K"), attribute(product, "N")

    def require_division(self, node: Any, count: int, what: str) -> None:
        if count % self.ranks:
            raise Unfit(node, f"{count} {what} do not divide among {self.ranks} ranks")

    def cut(self, block: Block, node: Any, index: int, cut: Cut) -> None:
        if name := operand(node, index):
            if name not in self.weights:
                raise Unfit(node, f"'{name}' is not an initializer")
            block.cuts[node.output[0], index] = cut

    def cut_packed(self, block: Block, node: Any, size: str, cut: Cut) -> None:
        """Weights, scales and zero points are each a row for every column, however they are shaped."""
        if operand(node, 4) or attribute(node, "weight_prepacked", 0):
            raise Unfit(node, "weights that are reordered (g_idx or prepacked) cannot be split")
        block.divided.append((node.output[0], size))
        for index in (1, 2, 3):
            self.cut(block, node, index, cut)

    def cut_columns(self, block: Block, node: Any, parts: tuple[int, ...]) -> None:
        self.require_division(node, self.sizes(node)[1], "columns")
        if node.op_type == "MatMul":
            self.cut(block, node, 1, Cut(1, parts))
        else:
            self.cut_packed(block, node, "N", Cut(0, parts))
            self.cut(block, node, 5, Cut(0, parts))

    def cut_rows(self, block: Block, node: Any) -> None:
        rows = self.sizes(node)[0]
        self.require_division(node, rows, "rows")
        if node.op_type == "MatMul":
            self.cut(block, node, 1, Cut(0))
            return
        size, zeros = attribute(node, "block_size"), self.weights.get(operand(node, 3))
        if rows % size:
            raise Unfit(node, f"{rows} rows are no whole number of blocks of {size}")
        self.require_division(node, rows // size, f"blocks of {size} rows")
        packed = zeros is not None and zeros.data_type == zeros.UINT8
        if packed and rows // size // self.ranks * attribute(node, "bits", 4) % 8:
            raise Unfit(
                node, f"the zero points of {rows // size // self.ranks} blocks a rank end in mid-byte"
            )
        self.cut_packed(block, node, "K", Cut(1))

    def follow_attention(self, block: Block, node: Any) -> Needs:
        heads, kv_heads = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
        self.require_division(node, kv_heads, "key-value heads")
        for index in range(5, len(node.input)):
            if node.input[index] and index not in SHARED_OPERANDS[node.op_type]:
                raise Unfit(node, f"input {index} ('{node.input[index]}') cannot be split")
        block.is_attention = True
        block.divided += [(node.output[0], "num_heads"), (node.output[0], "kv_num_heads")]
        caches = [*node.input[3:5], *node.output[1:]]
        block.caches |= {name: HEAD_AXES[node.op_type] for name in caches if name}
        if operand(node, 1):
            return [(name, (1,)) for name in node.input[:3]]
        return [(node.input[0], (heads, kv_heads, kv_heads))]

    def sizes_operand(self, node: Any) -> list[int]:
        source = self.producers.get(operand(node, 1))
        tensor = self.weights.get(operand(node, 1)) if source is None else attribute(source, "value")
        if operand(node, 1) not in self.constants or tensor is None or tensor.data_location:
            raise Unfit(node, "its sizes are not a constant in the model's own file")
        return [int(size) for size in numpy_helper.to_array(tensor)]

    def follow_split(self, block: Block, node: Any) -> Needs:
        sizes = self.sizes_operand(node)
        if attribute(node, "axis", 0) != -1:
            raise Unfit(node, "it must have axis -1")
        for size in sizes:
            self.require_division(node, size, "columns")
        block.resized[node.output[0]] = [size // self.ranks for size in sizes]
        block.inner.update(node.output)
        return [(node.input[0], tuple(sizes))]

    def follow_head_norm(self, block: Block, last: Any) -> Needs:
        """A Reshape to a row for each head, a norm of the rows, and `last`, which joins them again."""
        node = last
        while node is last or node.op_type != "Reshape":
            block.by_head.add(node.input[0])
            node = self.producers.get(node.input[0])
            kinds = ("Reshape", "Cast", "SimplifiedLayerNormalization")
            if node is None or node.op_type not in kinds or attribute(node, "axis", -1) != -1:
                raise Unfit(last, "only a Reshape that follows a norm of each head can be split")
            block.nodes.append(node)
        (*rows, head), (*outer, width) = self.sizes_operand(node), self.sizes_operand(last)
        if rows != [0, -1] or outer not in ([0, -1], [-1]) or min(head, width) < 1 or width % head:
            raise Unfit(last, "its shape is not that of whole heads")
        self.require_division(last, width // head, "heads")
        block.resized[last.output[0]] = [*outer, width // self.ranks]
        return [(node.input[0], (1,))]

    def follow(self, block: Block, name: str, parts: tuple[int, ...]) -> Needs:
        """Splits the node that makes `name`, and returns the values that must be split in turn."""
        node = self.producers.get(name)
        if node is None:
            raise Unfit(block.last, f"'{name}' does not come from a product with weights")
        block.nodes.append(node)
        if self.is_product(node):
            self.cut_columns(block, node, parts)
            return []
        if node.op_type in HEAD_AXES and name == node.output[0]:
            return self.follow_attention(block, node)
        if node.op_type == "Split" and parts == (1,):
            return self.follow_split(block, node)
        if node.op_type == "Reshape" and parts == (1,):
            return self.follow_head_norm(block, node)
        if node.op_type == "RotaryEmbedding" and parts == (1,):
            if heads := attribute(node, "num_heads", 0):
                self.require_division(node, heads, "heads")
                block.divided.append((node.output[0], "num_heads"))
            return [(node.input[0], parts)]
        if node.op_type not in ELEMENTWISE:
            raise Unfit(node, "this operator cannot be split")
        for index, each in enumerate(node.input):
            if each in self.constants and math.prod(self.constants[each][-1:]) > 1:
                self.cut(block, node, index, Cut(len(self.constants[each]) - 1, parts))
        return [(each, parts) for each in node.input if each and each not in self.constants]

    def block(self, last: Any) -> Block:
        block = Block(last, nodes=[last])
        waiting: Needs = [(last.input[0], (1,))]
        while waiting:
            name, parts = waiting.pop()
            if name not in block.inner:
                block.inner.add(name)
                waiting += self.follow(block, name, parts)
        self.cut_rows(block, last)
        members = {node.output[0] for node in block.nodes}
        for name in [*block.inner, *block.by_head, *block.caches]:
            for user in self.users[name]:
                if user.output[0] not in members:
                    raise Unfit(user, f"it needs all of '{name}', of which a rank has a share")
        for value in self.graph.output:
            if value.name in block.inner or value.name in block.by_head:
                raise Unfit(last, f"output '{value.name}' is a value of which a rank has a share")
        return block

    def ends_block(self, node: Any) -> bool:
        """Whether it is a product of attention's result, or of an activation of other products."""
        if not self.is_product(node):
            return False
        waiting, seen, kinds = [node.input[0]], set(), set()
        while waiting:
            name = waiting.pop()
            source = self.producers.get(name)
            if name in seen or name in self.constants or source is None:
                continue
            seen.add(name)
            kinds.add(source.op_type)
            if source.op_type in ELEMENTWISE:
                waiting += source.input
        is_activation = bool(kinds & ELEMENTWISE - {"Add", "Mul", "Cast", "Identity"})
        return bool(kinds & HEAD_AXES.keys()) or (is_activation and not kinds & NORMS)


def plan(graph: Any, ranks: int) -> list[Block]:
    planner = Planner(graph, ranks)
    blocks = [planner.block(node) for node in graph.node if planner.ends_block(node)]
    if not any(block.is_attention for block in blocks):
        raise ValueError(f"the model has no {' or '.join(HEAD_AXES)} between products with weights")
    covered = {node.output[0] for block in blocks for node in block.nodes}
    for node in graph.node:
        if node.op_type in ("MoE", "QMoE", *HEAD_AXES) and node.output[0] not in covered:
            raise Unfit(node, "it is in a form that cannot be split")
    return blocks

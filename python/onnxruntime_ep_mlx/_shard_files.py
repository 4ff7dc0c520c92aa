"""Writes each rank's folder. Weights are mapped one at a time, and copied in small pieces."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

import onnx
from onnx import helper, numpy_helper

from ._shard_plan import Block, Cut, attribute, operand, plan

DOMAIN = "mlx.distributed"
CONFIG = "genai_config.json"
COMPANIONS = (
    "tokenizer*",
    "*.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
)
PIECE_BYTES = 16 << 20
ALIGNMENT = 4096
INLINE_BYTES = 1024  # ONNX Runtime's shape inference cannot read external data


class Shard(NamedTuple):
    model: str
    split_bytes: int
    shared_bytes: int


class Share(NamedTuple):
    """A rank's part of a weight, which is seen as an array of shape `view`."""

    tensor: Any
    view: tuple[int, ...]
    cut: Cut


def _bytes_of(tensor: Any, folder: Path) -> Any:
    if tensor.data_location != tensor.EXTERNAL:
        raw = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        return np.frombuffer(raw, np.uint8)
    info = onnx.external_data_helper.ExternalDataInfo(tensor)
    if Path(info.location).is_absolute() or ".." in Path(info.location).parts:
        raise ValueError(f"the data of '{tensor.name}' is outside the model's folder: {info.location}")
    path, offset = folder / info.location, info.offset or 0
    available = path.stat().st_size - offset
    length = available if info.length is None else info.length
    if not 0 <= length <= available:
        raise ValueError(f"{path} is too short for '{tensor.name}'")
    return np.memmap(path, np.uint8, "r", offset, length) if length else np.empty(0, np.uint8)


def _pieces(data: Any, share: Share | None, rank: int, ranks: int) -> Iterator[Any]:
    rows = data.reshape(math.prod(share.view[: share.cut.axis]) if share else 1, -1 if data.size else 0)
    width, spans = rows.shape[1], [(0, rows.shape[1])]
    if share:
        edges = np.cumsum([0, *share.cut.parts]) * width // sum(share.cut.parts)
        sizes = np.diff(edges) // ranks
        spans = [(a + rank * n, a + (rank + 1) * n) for a, n in zip(edges, sizes, strict=False)]
    if len(rows) == 1:
        for start, end in spans:
            yield from (rows[0, i : min(i + PIECE_BYTES, end)] for i in range(start, end, PIECE_BYTES))
        return
    step = max(PIECE_BYTES // width, 1)
    for i in range(0, len(rows), step):
        yield np.concatenate([rows[i : i + step, start:end] for start, end in spans], axis=1)


def _store(tensor: Any, pieces: Iterator[Any], file: BinaryIO) -> int:
    file.write(bytes(-file.tell() % ALIGNMENT))
    offset = file.tell()
    file.writelines(piece.tobytes() for piece in pieces)
    length = file.tell() - offset
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": Path(file.name).name, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return length


def _share_operand(node: Any, index: int, cut: Cut, tensor: Any, ranks: int) -> tuple[Any, Share]:
    """The header of a rank's weight, under a name of its own, as the whole may have other users."""
    view = tuple(tensor.dims)
    if node.op_type == "MatMulNBits" and index in (1, 2, 3) and len(view) == 1:
        view = (attribute(node, "N"), view[0] // attribute(node, "N"))
    dims = list(tensor.dims)
    dims[min(cut.axis, len(dims) - 1)] //= ranks
    if view[cut.axis] % ranks or view[cut.axis] % sum(cut.parts):
        raise ValueError(f"'{tensor.name}' of shape {list(tensor.dims)} does not divide among {ranks} ranks")
    node.input[index] = f"{tensor.name}/share/{node.output[0]}"
    header = onnx.TensorProto(name=node.input[index], dims=dims, data_type=tensor.data_type)
    return header, Share(tensor, view, cut)


def _add_sum(node: Any, tag: int, rank: int, ranks: int) -> list[Any]:
    """With tags, a rank that fails in mid-run and starts over cannot pair with another layer."""
    whole = node.output[0]
    node.output[0] = f"{whole}/partial"
    if rank and node.op_type == "MatMulNBits" and operand(node, 5):
        del node.input[5]  # the bias counts once
    settings: dict[str, Any] = {"domain": DOMAIN, "group_size": ranks, "rank": rank, "tag": tag}
    return [node, helper.make_node("AllSum", node.output[:1], [whole], f"{whole}/AllSum", **settings)]


def _declare_shares(graph: Any, blocks: list[Block], ranks: int) -> None:
    inner = {name for block in blocks for name in block.inner}
    caches = {name: axis for block in blocks for name, axis in block.caches.items()}
    for value in [*graph.input, *graph.output, *graph.value_info]:
        dims = value.type.tensor_type.shape.dim
        if dims and (value.name in inner or value.name in caches):
            dim = dims[caches.get(value.name, -1)]
            if dim.dim_value:
                dim.dim_value //= ranks


def _names_used(graph: Any) -> set[str]:
    bodies = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    names = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    return names.union(*map(_names_used, bodies))


def _rewrite(source: Any, blocks: list[Block], rank: int, ranks: int) -> tuple[Any, list[tuple[Any, Share]]]:
    """A rank's model without its weights, and the shares that it needs."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    graph = model.graph
    nodes = {node.output[0]: node for node in graph.node}
    weights = {tensor.name: tensor for tensor in source.graph.initializer}
    graph.ClearField("initializer")
    shares = []
    for block in blocks:
        for name, sizes in block.resized.items():
            nodes[name].input[1] = f"{name}/sizes"
            graph.initializer.append(numpy_helper.from_array(np.array(sizes, np.int64), f"{name}/sizes"))
        for (name, index), cut in block.cuts.items():
            shares.append(_share_operand(nodes[name], index, cut, weights[nodes[name].input[index]], ranks))
        for name, key in block.divided:
            next(a for a in nodes[name].attribute if a.name == key).i //= ranks
    tags = {block.last.output[0]: tag for tag, block in enumerate(blocks, 1)}
    ordered = []
    for name, node in nodes.items():
        ordered += _add_sum(node, tags[name], rank, ranks) if name in tags else [node]
    graph.ClearField("node")
    graph.node.extend(ordered)
    _declare_shares(graph, blocks, ranks)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return model, shares


def _write_model(source: Any, blocks: list[Block], rank: int, ranks: int, old: Path, new: Path) -> list[int]:
    model, shares = _rewrite(source, blocks, rank, ranks)
    graph, used, sizes = model.graph, _names_used(model.graph), [0, 0]
    with new.with_name(f"{new.name}.data").open("wb") as file:
        for header, share in shares:
            sizes[0] += _store(header, _pieces(_bytes_of(share.tensor, old), share, rank, ranks), file)
            graph.initializer.append(header)
        for tensor in source.graph.initializer:
            if tensor.name not in used:
                continue
            data = _bytes_of(tensor, old)
            header = graph.initializer.add(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            if data.size <= INLINE_BYTES:
                header.raw_data = data.tobytes()
            else:
                _store(header, _pieces(data, None, rank, ranks), file)
            sizes[1] += data.size
    dropped = {tensor.name for tensor in source.graph.initializer} - used
    for values in (graph.input, graph.value_info):
        for index in reversed(range(len(values))):
            if values[index].name in dropped:
                del values[index]
    onnx.save(model, new)
    return sizes


def _write_companions(old: Path, new: Path, ranks: int) -> None:
    config = json.loads((old / CONFIG).read_bytes())
    for key in ("num_attention_heads", "num_key_value_heads"):
        config["model"]["decoder"][key] //= ranks
    (new / CONFIG).write_text(json.dumps(config, indent=4))
    for pattern in COMPANIONS:
        for path in old.glob(pattern):
            shutil.copyfile(path, new / path.name)


def _find_decoder(folder: Path) -> Path:
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG}; name the decoder's .onnx file")
    return folder / str(json.loads((folder / CONFIG).read_bytes())["model"]["decoder"]["filename"])


def write_shards(path: Path, ranks: int, output: Path) -> list[Shard]:
    """Writes `output`/rank0 and so on. They appear only once all are whole."""
    if ranks < 2:
        raise ValueError(f"the number of ranks is {ranks}, but must be 2 or more")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise FileExistsError(f"{output} exists, and is not an empty folder")
    path = _find_decoder(path) if path.is_dir() else path
    source = onnx.load(path, load_external_data=False)
    if any(node.domain == DOMAIN for node in source.graph.node):
        raise ValueError(f"{path} is one rank's model already")
    blocks, shards = plan(source.graph, ranks), []
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output) as staging:
        for rank in range(ranks):
            folder = Path(staging, f"rank{rank}")
            folder.mkdir()
            sizes = _write_model(source, blocks, rank, ranks, path.parent, folder / path.name)
            if (path.parent / CONFIG).is_file():
                _write_companions(path.parent, folder, ranks)
            shards.append(Shard(str(output / folder.name / path.name), *sizes))
        for folder in list(Path(staging).iterdir()):
            folder.rename(output / folder.name)
    return shards

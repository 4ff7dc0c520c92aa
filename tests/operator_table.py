"""Writes docs/operators.md from the tables in the library: python tests/operator_table.py"""

import ctypes
import itertools
from collections import defaultdict
from pathlib import Path

import onnxruntime_ep_mlx as mlx_ep

PAGE = Path(__file__).parents[1] / "docs/operators.md"
HEAD = """# Operators

`python tests/operator_table.py` writes this page from the tables in `src/onnx/ops/`.

Each operator runs on every back end. A version is the opset in which a form of the operator came in:
a model of opset 17 holds version 14 of Add. A node is left to ONNX Runtime's other providers if it:

- is not listed here, or has an attribute, input or version that we do not know;
- holds strings, complex numbers or maps;
- would have to hand a sequence or an optional to ONNX Runtime, which a plugin cannot do. With
  `device_tensors`, it cannot take one from another provider either, nor on CUDA a sequence from the caller;
- has a declined node in its body.

`ort-mlx explain MODEL` gives the reason for each such node.
"""


class _Row(ctypes.Structure):
    _fields_ = (
        ("domain", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("first", ctypes.c_int32),
        ("last", ctypes.c_int32),
    )


def versions():
    """For each domain and operator, the set of versions that we take."""
    library, row, found = ctypes.CDLL(mlx_ep.library_path()), _Row(), defaultdict(set)
    for index in itertools.count():
        if library.ort_mlx_operator(ctypes.c_size_t(index), ctypes.byref(row)):
            return found
        found[row.domain.decode(), row.name.decode()] |= set(range(row.first, row.last + 1))


def _spans(numbers):
    firsts, lasts = ([n for n in sorted(numbers) if n + step not in numbers] for step in (-1, 1))
    return ", ".join(str(a) if a == b else f"{a} to {b}" for a, b in zip(firsts, lasts, strict=True))


def page():
    text = HEAD
    for domain, group in itertools.groupby(sorted(versions().items()), lambda item: item[0][0]):
        rows = [f"| {name} | {_spans(numbers)} |\n" for (_, name), numbers in group]
        text += (
            f"\n## {domain or 'ai.onnx'} ({len(rows)})\n\n| operator | versions |\n|---|---|\n{''.join(rows)}"
        )
    return text


if __name__ == "__main__":
    PAGE.write_text(page())

"""Inputs for a model whose user has given none."""

from collections.abc import Mapping
from typing import Any

# For sizes that the model leaves open. Vision models shrink an image up to 32 times.
FIRST_AXIS, OTHER_AXES = 1, 32


def numpy_type(value: Any) -> Any:
    """The dtype of a session's input or output; None if numpy has none, or it is no tensor."""
    import numpy as np

    name = value.type.removeprefix("tensor(").removesuffix(")")
    name = {"float": "float32", "double": "float64"}.get(name, name)
    plain = ["bool", "float16", "float32", "float64"]
    plain += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    return np.dtype(name) if name in plain else None


def _size_names(value: Any) -> list[str]:
    """The open sizes of an input go by their names in the model, and as INPUT.AXIS."""
    return [
        size if isinstance(size, str) else f"{value.name}.{axis}" for axis, size in enumerate(value.shape)
    ]


def _known_sizes(inputs: list[Any], given: Mapping[str, Any], dims: Mapping[str, int]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for value in inputs:
        if value.name in given:
            sizes.update(zip(_size_names(value), given[value.name].shape, strict=False))
    return sizes | dict(dims)


def _refuse_unknown(what: str, used: Mapping[str, Any], known: list[str]) -> None:
    for name in used:
        if name not in known:
            raise ValueError(f"the model has no {what} '{name}'; it has {', '.join(known) or 'none'}")


def draw_inputs(session: Any, given: Mapping[str, Any], dims: Mapping[str, int]) -> dict[str, Any]:
    """`given`, and the rest: floats are normal, and integers are 1, which suits ids, masks and lengths."""
    import numpy as np

    inputs = session.get_inputs()
    open_axes = [
        (value, axis)
        for value in inputs
        for axis, size in enumerate(value.shape)
        if not isinstance(size, int) or size < 0
    ]
    names = [name for value, axis in open_axes for name in (_size_names(value)[axis], f"{value.name}.{axis}")]
    _refuse_unknown(
        "input", given, [each.name for each in [*inputs, *session.get_overridable_initializers()]]
    )
    _refuse_unknown("open size", dims, list(dict.fromkeys(names)))
    sizes, shapes = _known_sizes(inputs, given, dims), {value.name: list(value.shape) for value in inputs}
    for value, axis in open_axes:
        named = sizes.setdefault(_size_names(value)[axis], OTHER_AXES if axis else FIRST_AXIS)
        shapes[value.name][axis] = dims.get(f"{value.name}.{axis}", named)

    random, feed = np.random.default_rng(0), dict(given)
    for value in inputs:
        if value.name in given:
            continue
        dtype, shape = numpy_type(value), shapes[value.name]
        if dtype is None:
            raise ValueError(f"input '{value.name}' is a {value.type}, which cannot be drawn")
        feed[value.name] = np.asarray(
            random.standard_normal(shape) if dtype.kind == "f" else np.ones(shape), dtype
        )
    return feed

"""The node tests of the `onnx` package, generated once and kept in a zip file with one entry a case."""

import fcntl
import pickle
import warnings
import zipfile

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as binding

import onnx
from onnx import numpy_helper


def _loads(model):
    """Whether ONNX Runtime accepts the graph. No provider is asked, so none need have a kernel for it."""
    settings = ort.SessionOptions()
    settings.log_severity_level = 4
    try:
        binding.InferenceSession(settings, model.SerializeToString(), False, False)
    except (binding.Fail, binding.InvalidGraph, binding.InvalidArgument):
        return False
    return True


def _holds_strings(kind):
    which = kind.WhichOneof("value")
    if which in ("sequence_type", "optional_type"):
        return _holds_strings(getattr(kind, which).elem_type)
    return kind.tensor_type.elem_type == onnx.TensorProto.STRING


def _in_scope(model):
    graph = model.graph
    types = [each.type for each in [*graph.input, *graph.output]]
    # A plugin cannot produce a sequence or an optional.
    tensors_out = all(each.type.HasField("tensor_type") for each in graph.output)
    return not any(map(_holds_strings, types)) and tensors_out and _loads(model)


def _plain(value):
    """An array, a list of them, or None for an empty optional."""
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return None if value is None else np.asarray(value)


def _generate(path):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    partial = path.with_suffix(".partial")
    with zipfile.ZipFile(partial, "w") as archive:
        for case in cases:
            if _in_scope(case.model):
                case.data_sets = [(_plain(list(fed)), _plain(list(wanted))) for fed, wanted in case.data_sets]
                archive.writestr(case.name, pickle.dumps(case))
    partial.rename(path)


class NodeCases:
    """The cases that ONNX Runtime loads, that use no strings, and whose outputs are tensors."""

    def __init__(self, folder):
        path = folder / f"onnx-{onnx.__version__}-ort-{ort.__version__}-numpy-{np.__version__}.zip"
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                _generate(path)
        self.archive = zipfile.ZipFile(path)

    def names(self):
        return sorted(self.archive.namelist())

    def load(self, name):
        return pickle.loads(self.archive.read(name))

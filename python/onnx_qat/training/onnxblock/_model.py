"""The model that blocks append to."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import importlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_qat._models import is_path, serialized
from onnx_qat.errors import Error, InvalidModelError, InvalidOptionError, UnknownNameError

if TYPE_CHECKING:
    import onnx
else:

    class _Onnx:
        """The package `onnx`, imported at its first use, since built-in losses and optimizers do without it."""

        def __getattr__(self, name: str) -> Any:
            try:
                return getattr(importlib.import_module("onnx"), name)
            except ImportError as error:
                raise Error("blocks need the package onnx: pip install onnx") from error

    onnx = _Onnx()

__all__ = ["Base", "base", "current", "empty_base", "load", "onnx"]

_CURRENT: contextvars.ContextVar[Base] = contextvars.ContextVar("base")


class Base:
    """A model under construction. What is added gets a name that the model does not have yet."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model

    def has(self, name: str) -> bool:
        """Whether the model has a value of this name."""
        return name in self._value_names()

    def fresh_name(self, stem: str) -> str:
        """Returns a name for a new value."""
        taken = self._value_names()
        return next(name for number in range(len(taken) + 1) if (name := f"block/{stem}_{number}") not in taken)

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node with one output, and returns the name of that."""
        for name in inputs:
            if not isinstance(name, str) or (name and not self.has(name)):
                raise UnknownNameError(f"{op_type} reads {name!r}, but the model has no value of that name")
        output = self.fresh_name(op_type)
        self.model.graph.node.append(onnx.helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def add_constant(self, values: Any, stem: str = "constant") -> str:
        """Adds an initializer of float32, and returns its name."""
        name = self.fresh_name(stem)
        self.model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name

    def add_input_like(self, like: str, name: str) -> onnx.ValueInfoProto:
        """Adds an input with the type and shape of another value, and returns its declaration."""
        self.model.graph.input.append(self.declaration(like))
        self.model.graph.input[-1].name = name
        return self.model.graph.input[-1]

    def declaration(self, name: str) -> onnx.ValueInfoProto:
        """Returns a copy of a value's type and shape."""
        if not self.has(name):
            raise UnknownNameError(f"the model has no value {name!r}")
        for model in self._with_inferred_shapes():
            for info in (*model.graph.input, *model.graph.output, *model.graph.value_info):
                if info.name == name:
                    return copy.deepcopy(info)
        raise InvalidModelError(f"the type of {name!r} is not known; make it an output of the model")

    def _with_inferred_shapes(self) -> Iterator[onnx.ModelProto]:
        yield self.model
        yield onnx.shape_inference.infer_shapes(self.model)

    def _value_names(self) -> set[str]:
        graph = self.model.graph
        computed = {name for node in graph.node for name in node.output}
        return computed | {value.name for value in graph.input} | {value.name for value in graph.initializer}


def current() -> Base:
    """Returns the model of the innermost `base` or `empty_base` on this thread."""
    found = _CURRENT.get(None)
    if found is None:
        raise InvalidOptionError("a block must be called within `with onnxblock.base(model)` or `empty_base()`")
    return found


def load(model: Any) -> onnx.ModelProto:
    """Returns a path, bytes or a ModelProto as the last."""
    if isinstance(model, onnx.ModelProto):
        return model
    try:
        return onnx.load(os.fsdecode(model)) if is_path(model) else onnx.load_from_string(serialized("model", model))
    except Exception as error:
        raise InvalidModelError(f"cannot read {model if is_path(model) else '`model`'}: {error}") from error


@contextlib.contextmanager
def base(model: onnx.ModelProto, model_path: str | None = None) -> Iterator[Base]:
    """Makes the blocks that are called within it append to a copy of a model, which is the `model` of what it yields.

    Any external data that is not loaded yet is read from beside `model_path`.
    """
    building = Base(copy.deepcopy(load(model)))
    if model_path is not None:
        onnx.load_external_data_for_model(building.model, os.path.dirname(model_path))
    token = _CURRENT.set(building)
    try:
        yield building
    finally:
        _CURRENT.reset(token)


def empty_base(opset_version: int | None = None) -> contextlib.AbstractContextManager[Base]:
    """Does what `base` does, with a model that has no nodes."""
    opset = onnx.helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    return base(onnx.helper.make_model(onnx.helper.make_graph([], "blocks", [], []), opset_imports=[opset]))

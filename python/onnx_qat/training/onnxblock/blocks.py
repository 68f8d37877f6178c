"""The base class of all blocks, and a block for each common operator. Blocks take and return the names of values."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np

from onnx_qat.training.onnxblock._model import current, onnx


class Block(abc.ABC):
    """Some nodes, which a call appends to the model of `onnxblock.base`. A subclass defines `build`."""

    def __init__(self, temp_file_name: str | None = None) -> None:
        """Takes the argument of onnxruntime's blocks, but writes no file."""

    @property
    def base(self) -> onnx.ModelProto:
        """The model that is being built, for a `build` that adds nodes of its own."""
        return current().model

    @abc.abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Appends the nodes, often by calling other blocks, and returns the names of the results."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)


class _Operator(Block):
    """One node of the operator that the class is named after."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls._op_type = cls.__name__

    _op_type: str

    def __init__(self, **attributes: Any) -> None:
        self._attributes = attributes

    def build(self, *inputs: str, **named: str) -> str:
        # The keywords are `input_name`, or `input_name1` and `input_name2`.
        inputs += tuple(named[keyword] for keyword in sorted(named))
        return current().add_node(self._op_type, *inputs, **self._attributes)


class Add(_Operator):
    """The sum of two values."""


class Sub(_Operator):
    """The difference of two values."""


class Mul(_Operator):
    """The product of two values."""


class Div(_Operator):
    """The quotient of two values."""


class Sigmoid(_Operator):
    """The logistic function."""


class Log(_Operator):
    """The natural logarithm."""


class Neg(_Operator):
    """The negative."""


class Abs(_Operator):
    """The absolute value."""


class ReduceMean(_Operator):
    """The mean of all elements."""

    def __init__(self, keepdims: bool = True) -> None:
        super().__init__(keepdims=int(keepdims))


class ReduceSum(_Operator):
    """The sum of all elements."""

    def __init__(self, keepdims: bool = True) -> None:
        super().__init__(keepdims=int(keepdims))


class Cast(_Operator):
    """A value in another type, given as one of `onnx.TensorProto`'s."""

    def __init__(self, to: int) -> None:
        super().__init__(to=to)


class Pow(Block):
    """A fixed power."""

    def __init__(self, exponent: float) -> None:
        self._exponent = exponent

    def build(self, pow_input_name: str) -> str:
        return current().add_node("Pow", pow_input_name, current().add_constant(self._exponent))


class Clip(Block):
    """A value between fixed limits, of which either may be left out."""

    def __init__(self, clip_min: float | None = None, clip_max: float | None = None) -> None:
        self._limits = (clip_min, clip_max)

    def build(self, clip_input_name: str) -> str:
        limits = ["" if limit is None else current().add_constant(limit) for limit in self._limits]
        return current().add_node("Clip", clip_input_name, *limits)


class Constant(Block):
    """One float."""

    def __init__(self, value_float: float) -> None:
        self._value = value_float

    def build(self) -> str:
        return current().add_constant(self._value)


class PassThrough(Block):
    """Adds nothing, and returns the names that it is given."""

    def build(self, *input_names: str) -> tuple[str, ...]:
        return input_names


class InputLike(Block):
    """A new input of the model, with the type and shape of the value `like`."""

    def __init__(self, like: str) -> None:
        self._like = like

    def build(self, input_name: str | None = None) -> str:
        return current().add_input_like(self._like, input_name or current().fresh_name("input")).name


class Linear(Block):
    """A new fully connected layer, whose parameters are drawn from `np.random`'s standard normal distribution."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, alpha: float = 1.0, beta: float = 1.0
    ) -> None:
        self._shapes = {"weight": (in_features, out_features), **({"bias": (out_features,)} if bias else {})}
        self._factors = {"alpha": float(alpha), "beta": float(beta)}

    def build(self, linear_input_name: str) -> str:
        drawn = {f"linear.{role}": np.random.standard_normal(shape) for role, shape in self._shapes.items()}
        parameters = [current().add_constant(values, stem) for stem, values in drawn.items()]
        return current().add_node("Gemm", linear_input_name, *parameters, **self._factors)

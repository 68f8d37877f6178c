"""The four jobs. Their options are those of the commands, from which their docstrings list them."""

import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar, Unpack

from numpy.typing import NDArray

from onnx_qat import _native
from onnx_qat._call import call
from onnx_qat._keywords import EvalKeywords, FinetuneKeywords, InspectKeywords, QuantizeKeywords
from onnx_qat._models import Model
from onnx_qat._options import PathLike
from onnx_qat._result import Result

__all__ = ["Result", "evaluate", "finetune", "inspect", "quantize"]

_Function = TypeVar("_Function", bound=Callable[..., Result])


class CalibrationDataReader(Protocol):
    """A reader as onnxruntime's quantizer takes it."""

    def get_next(self) -> Mapping[str, Any] | None: ...


class Dataset(Protocol):
    """Samples that are read by their index, as from PyTorch's Dataset."""

    def __getitem__(self, index: int, /) -> Any: ...


Data: TypeAlias = PathLike | Mapping[str, Any] | Iterable[Any] | CalibrationDataReader | Dataset
Metric: TypeAlias = str | Callable[[dict[str, NDArray[Any]], dict[str, NDArray[Any]]], float]

_ARGUMENTS = """
A model is a path, bytes or a ModelProto, which is never changed. Data is a path, a dict of arrays, a table, an
iterable of batches or of samples, or a CalibrationDataReader. `metric` is a name, or a function of two dicts of
arrays, the model's outputs and the data, for which more is better. `progress` turns the bar on or off.
"""


def _with_options_of(command: str) -> Callable[[_Function], _Function]:
    """Adds a command's options to a function's docstring."""

    def document(function: _Function) -> _Function:
        options = (f"{keyword}: {help_text}" for keyword, _, help_text in _native.describe_options(command))
        listed = (textwrap.fill(line, 116, initial_indent="    ", subsequent_indent="        ") for line in options)
        arguments = "" if command == "inspect" else _ARGUMENTS
        function.__doc__ = "\n".join([function.__doc__ or "", arguments, "Args:", *listed])
        return function

    return document


@_with_options_of("quantize")
def quantize(
    model: Model,
    data: Data | None = None,
    out: PathLike | None = None,
    *,
    eval_data: Data | None = None,
    metric: Metric | None = None,
    progress: bool | None = None,
    **options: Unpack[QuantizeKeywords],
) -> Result:
    """Calibrates a float model on some data, scores it, and writes it to `out`, as `qat quantize` does."""
    own = {"data": data, "out": out, "eval_data": eval_data, "metric": metric, "progress": progress}
    return call("quantize", model, {**own, **options})


@_with_options_of("finetune")
def finetune(
    model: Model,
    data: Data,
    out: PathLike,
    *,
    eval_data: Data | None = None,
    float_model: Model | None = None,
    metric: Metric | None = None,
    progress: bool | None = None,
    **options: Unpack[FinetuneKeywords],
) -> Result:
    """Quantizes a model if need be, trains it, and writes the best result to `out`, as `qat finetune` does."""
    own = {"data": data, "out": out, "eval_data": eval_data, "float_model": float_model, "metric": metric}
    return call("finetune", model, {**own, "progress": progress, **options})


@_with_options_of("eval")
def evaluate(
    model: Model,
    data: Data,
    *,
    float_model: Model | None = None,
    metric: Metric | None = None,
    progress: bool | None = None,
    **options: Unpack[EvalKeywords],
) -> Result:
    """Scores a model or an artifact folder, as `qat eval` does."""
    own = {"data": data, "float_model": float_model, "metric": metric, "progress": progress}
    return call("eval", model, {**own, **options})


@_with_options_of("inspect")
def inspect(model: Model, **options: Unpack[InspectKeywords]) -> Result:
    """Lists the inputs, outputs, quantizers and parameters of a model or an artifact folder, as `qat inspect` does."""
    return call("inspect", model, {**options})

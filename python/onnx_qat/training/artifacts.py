"""Generates the graphs and the checkpoint for training."""

import enum
import os
from collections.abc import Iterable
from typing import Any

from onnx_qat._models import Model, is_path, serialized
from onnx_qat._options import PathLike
from onnx_qat.errors import InvalidOptionError
from onnx_qat.training import onnxblock
from onnx_qat.training._generate import as_names, generate
from onnx_qat.training.onnxblock._model import load


class LossType(enum.Enum):
    """The built-in losses. Cross-entropy adds the input `labels`, and the others add `target`."""

    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4


class OptimType(enum.Enum):
    """The built-in optimizers, with the default settings of `onnxblock.optim`."""

    AdamW = 1
    SGD = 2


def generate_artifacts(
    model: Model,
    requires_grad: Iterable[str] | None = None,
    frozen_params: Iterable[str] | None = None,
    loss: LossType | onnxblock.Block | None = None,
    optimizer: OptimType | onnxblock.Block | None = None,
    artifact_directory: PathLike | bytes | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: PathLike | None = None,
    additional_output_names: Iterable[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Iterable[str] | None = None,
) -> None:
    """Writes `training_model.onnx`, `eval_model.onnx`, `optimizer_model.onnx` and `checkpoint`, all or none.

    Args:
        model: A float or a QDQ model, as a ModelProto, bytes or a path. It is not changed.
        requires_grad: The initializers that train. Without any, all weights do that are not frozen.
        frozen_params: The initializers that the checkpoint holds, but that do not train.
        loss: A built-in loss or a block. Without one, the model's first output is the loss.
        optimizer: A built-in optimizer, or one of `onnxblock.optim`. Without one, its file is not written.
        artifact_directory: The folder, by default the working one. Files of the same names are replaced.
        prefix: What stands before each file's name.
        ort_format: Must be false.
        custom_op_library: Must be None.
        additional_output_names: The values that both graphs return after the loss.
        nominal_checkpoint: Whether to also write `nominal_checkpoint`, which has names but no values.
        loss_input_names: The values that the loss reads, instead of the model's outputs.
    """
    if ort_format:
        raise InvalidOptionError("`ort_format` is not supported: the graphs are written and read as .onnx files")
    if custom_op_library is not None:
        raise InvalidOptionError("`custom_op_library` is not supported; write the operators as functions of the model")
    optimizer_model = _optimizer_model(optimizer)
    reads = as_names("loss_input_names", loss_input_names)
    if isinstance(loss, onnxblock.Block):
        with onnxblock.base(load(model)) as base:
            reads = as_names("loss", loss(*(reads or [output.name for output in base.model.graph.output])))
        model = base.model
    elif loss is not None and not isinstance(loss, LossType):
        raise InvalidOptionError(f"`loss` must be a LossType or a Block of onnx_qat.training, not {loss!r}")
    generated = generate(
        model if is_path(model) else serialized("model", model),
        as_names("requires_grad", requires_grad),
        as_names("frozen_params", frozen_params),
        loss.value if isinstance(loss, LossType) else None,
        reads,
        as_names("additional_output_names", additional_output_names),
    )
    generated.save(os.fsdecode(artifact_directory or "."), prefix, optimizer_model, bool(nominal_checkpoint))


def _optimizer_model(optimizer: Any) -> bytes | None:
    if optimizer is None:
        return None
    if isinstance(optimizer, OptimType):
        optimizer = onnxblock.optim.AdamW() if optimizer is OptimType.AdamW else onnxblock.optim.SGD()
    if not isinstance(optimizer, onnxblock.optim.AdamW | onnxblock.optim.SGD):
        raise InvalidOptionError(f"`optimizer` must be an OptimType, or onnxblock's AdamW or SGD, not {optimizer!r}")
    return optimizer.serialized()

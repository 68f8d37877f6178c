"""Moves parameters between checkpoints and ONNX's tensors."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_qat import _native
from onnx_qat._options import PathLike
from onnx_qat.errors import InvalidArtifactsError
from onnx_qat.training.onnxblock._model import onnx


def save_checkpoint(
    parameters: tuple[Iterable[onnx.TensorProto], Iterable[onnx.TensorProto]],
    path_to_checkpoint: PathLike,
    nominal_checkpoint: bool = False,
) -> None:
    """Writes a checkpoint of the trainable and the frozen parameters. A nominal one has their names but no values."""
    trainable, frozen = ({tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in own} for own in parameters)
    _native.State(trainable, frozen).save(path_to_checkpoint, False, bool(nominal_checkpoint))


def load_checkpoint_to_model(path_to_checkpoint: PathLike, model: onnx.ModelProto) -> None:
    """Replaces the values of a model's initializers by those of the parameters with their names."""
    state = _native.State.load(path_to_checkpoint)
    names = dict(state.parameters())
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in names]
    if not tensors:
        raise InvalidArtifactsError(f"the model has no initializer with the name of one in {path_to_checkpoint}")
    arrays = [state.get(tensor.name, False) for tensor in tensors]
    for tensor, array in zip(tensors, arrays, strict=True):
        if tuple(tensor.dims) != array.shape:
            raise InvalidArtifactsError(
                f"'{tensor.name}' has the shape {array.shape} in {path_to_checkpoint}, "
                f"but {tuple(tensor.dims)} in the model"
            )
    for tensor, array in zip(tensors, arrays, strict=True):
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))

"""Runs the training and eval graphs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_qat import _native
from onnx_qat._options import PathLike
from onnx_qat.errors import InvalidOptionError
from onnx_qat.training._generate import as_names
from onnx_qat.training.api.checkpoint_state import CheckpointState


class Buffer(np.ndarray):
    """An array that also has the `numpy` of onnxruntime's OrtValue."""

    def numpy(self) -> NDArray[Any]:
        """Returns the same memory as a plain array."""
        return np.asarray(self)


class Module:
    """Computes losses and gradients with the parameters of a state. A new one is in training mode.

    Args:
        train_model_uri: The training graph.
        state: The parameters, and the place for their gradients.
        eval_model_uri: The eval graph. Without it, that is derived from the training graph.
        device: "cpu", "cuda", "cuda:1" and so on, as `--device` takes it.
        session_options: Of onnxruntime's SessionOptions, only `intra_op_num_threads` counts.
    """

    def __init__(
        self,
        train_model_uri: PathLike,
        state: CheckpointState,
        eval_model_uri: PathLike | None = None,
        device: str = "cpu",
        session_options: Any = None,
    ) -> None:
        if not isinstance(state, CheckpointState):
            raise InvalidOptionError(f"`state` must be a CheckpointState of onnx_qat.training, not {type(state)}")
        threads = getattr(session_options, "intra_op_num_threads", 0) or None
        with state._in_use():
            self._module = _native.Module(train_model_uri, state._state, eval_model_uri, str(device).lower(), threads)
        self._state = state
        self.training = True

    def __call__(self, *user_inputs: Any) -> Any:
        """Runs one batch, and in training mode adds its gradients to the state's.

        The inputs are arrays, torch tensors or OrtValues, in the order of `input_names`. It returns the loss, or a
        tuple that starts with it: as OrtValues if all inputs are, and else as arrays.
        """
        with self._state._in_use():
            outputs: list[Any] = self._module.step(user_inputs, self.training)
        if user_inputs and all(hasattr(value, "ortvalue_from_numpy") for value in user_inputs):
            outputs = [user_inputs[0].ortvalue_from_numpy(output) for output in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def train(self, mode: bool = True) -> "Module":
        """Selects the training graph, or with false the eval graph."""
        self.training = bool(mode)
        return self

    def eval(self) -> "Module":
        """Selects the eval graph."""
        return self.train(False)

    def lazy_reset_grad(self) -> None:
        """Makes the next training step overwrite the gradients. They stay readable until then."""
        self._module.lazy_reset_grad()

    def input_names(self) -> list[str]:
        """Returns the names of what a call takes."""
        return self._module.input_names

    def output_names(self) -> list[str]:
        """Returns the names of what a call returns in the current mode."""
        return self._module.output_names(self.training)

    def get_parameters_size(self, trainable_only: bool = True) -> int:
        """Returns the number of values in the trainable parameters, or in all."""
        return self._module.parameters_size(bool(trainable_only))

    def get_contiguous_parameters(self, trainable_only: bool = False) -> Buffer:
        """Returns a flat float32 copy of all parameters, or of the trainable ones, in the graphs' order."""
        with self._state._in_use():
            return self._module.contiguous_parameters(bool(trainable_only)).view(Buffer)

    def copy_buffer_to_parameters(self, buffer: Any, trainable_only: bool = True) -> None:
        """Sets the trainable parameters, or all, from what `get_contiguous_parameters` returns."""
        with self._state._in_use():
            self._module.copy_buffer_to_parameters(buffer, bool(trainable_only))

    def export_model_for_inferencing(self, inference_model_uri: PathLike, graph_output_names: Iterable[str]) -> None:
        """Writes the part of the model that these outputs need, with the state's parameters."""
        with self._state._in_use():
            self._module.export(inference_model_uri, as_names("graph_output_names", graph_output_names))

"""The blocks that end a model: their results become its outputs."""

from __future__ import annotations

import copy
from typing import Any

from onnx_qat import _native
from onnx_qat._models import serialized
from onnx_qat.errors import InvalidOptionError
from onnx_qat.training._generate import as_names, generate
from onnx_qat.training.onnxblock._model import current, onnx
from onnx_qat.training.onnxblock.blocks import Block

NOT_BUILT = "the block has no model yet; call it within `with onnxblock.base(model)` first"


class ForwardBlock(Block):
    """A block whose call gives a model that computes its results."""

    _model: onnx.ModelProto | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self.build(*args, **kwargs)
        outputs = [current().declaration(name) for name in as_names("build", results)]
        del self.base.graph.output[:]
        self.base.graph.output.extend(outputs)
        self._model = copy.deepcopy(self.base)
        return results

    def to_model_proto(self) -> onnx.ModelProto:
        """Returns the model."""
        if self._model is None:
            raise InvalidOptionError(NOT_BUILT)
        return self._model


class TrainingBlock(Block):
    """A block whose call gives a training and an eval graph. Its first result is the loss."""

    def __init__(self) -> None:
        self._trains: dict[str, bool] = {}
        self._generated: _native.Generated | None = None

    def requires_grad(self, argument_name: str, value: bool = True) -> None:
        """Makes an initializer a trainable or a frozen parameter. If none is trainable, all other weights are."""
        self._trains[argument_name] = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self.build(*args, **kwargs)
        trainable = [name for name, trains in self._trains.items() if trains]
        frozen = [name for name, trains in self._trains.items() if not trains]
        self._generated = generate(
            serialized("model", self.base), trainable, frozen, None, as_names("build", results), []
        )
        self.base.ParseFromString(self._generated.to_bytes()[0])
        return results

    def parameters(self) -> tuple[list[onnx.TensorProto], list[onnx.TensorProto]]:
        """Returns the trainable and the frozen parameters, as `save_checkpoint` takes them."""
        state = self._built().state()
        trainable: list[onnx.TensorProto] = []
        frozen: list[onnx.TensorProto] = []
        for name, trains in state.parameters():
            (trainable if trains else frozen).append(onnx.numpy_helper.from_array(state.get(name, False), name))
        return trainable, frozen

    def to_model_proto(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """Returns the training and the eval graph."""
        training, evaluation = self._built().to_bytes()
        return onnx.load_from_string(training), onnx.load_from_string(evaluation)

    def _built(self) -> _native.Generated:
        if self._generated is None:
            raise InvalidOptionError(NOT_BUILT)
        return self._generated

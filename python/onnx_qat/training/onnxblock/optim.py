"""The optimizers. A call within `onnxblock.empty_base` builds the graph, which suits any parameters."""

from dataclasses import dataclass
from typing import Any

from onnx_qat import _native
from onnx_qat.errors import InvalidOptionError
from onnx_qat.training.onnxblock._model import current
from onnx_qat.training.onnxblock.onnxblock import ForwardBlock

__all__ = ["SGD", "AdamW", "ClipGradNorm"]


@dataclass
class ClipGradNorm:
    """Scales all gradients down so that their joint L2 norm is at most `max_norm`."""

    max_norm: float


class _Optimizer(ForwardBlock):
    def __init__(self, adamw: tuple[float, float, float, float, bool] | None, clip_grad: ClipGradNorm | None) -> None:
        if clip_grad is not None and not isinstance(clip_grad, ClipGradNorm):
            raise InvalidOptionError(f"`clip_grad` must be a ClipGradNorm, not {clip_grad!r}")
        self._serialized = _native.optimizer_model(adamw, clip_grad.max_norm if clip_grad else None)

    def serialized(self) -> bytes:
        """Returns the contents of `optimizer_model.onnx`."""
        return self._serialized

    def build(self, parameters: Any = None) -> str:
        model = current().model
        model.ParseFromString(self._serialized)
        return model.graph.output[0].name


class AdamW(_Optimizer):
    """AdamW as ONNX Runtime has it, with the decay after the update."""

    def __init__(
        self,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        clip_grad: ClipGradNorm | None = None,
    ) -> None:
        if len(betas) != 2:
            raise InvalidOptionError(f"`betas` must be two numbers, not {betas!r}")
        super().__init__((*betas, eps, weight_decay, bool(bias_correction)), clip_grad)


class SGD(_Optimizer):
    """Gradient descent without momentum."""

    def __init__(self, clip_grad: ClipGradNorm | None = None) -> None:
        super().__init__(None, clip_grad)

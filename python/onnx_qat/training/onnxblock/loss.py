"""The losses. Each adds an input for its labels or targets, unless the model has a value of that name.

`reduction` is "mean", "sum" or "none".
"""

from typing import Any

from onnx_qat._arrays import as_numbers
from onnx_qat.errors import InvalidModelError, InvalidOptionError
from onnx_qat.training.onnxblock import blocks
from onnx_qat.training.onnxblock._model import current, onnx

__all__ = ["BCEWithLogitsLoss", "CrossEntropyLoss", "L1Loss", "MSELoss"]


class _Loss(blocks.Block):
    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in ("mean", "sum", "none"):
            raise InvalidOptionError(f'`reduction` must be "mean", "sum" or "none", not {reduction!r}')
        self._reduction = reduction

    def _reduced(self, terms: str) -> str:
        if self._reduction == "none":
            return terms
        reduce = blocks.ReduceMean if self._reduction == "mean" else blocks.ReduceSum
        return reduce(keepdims=False)(terms)


def _target(prediction: str, name: str | None) -> str:
    return name if name and current().has(name) else blocks.InputLike(prediction)(name)


def _weighted(terms: str, weights: Any) -> str:
    return terms if weights is None else blocks.Mul()(terms, current().add_constant(as_numbers("weight", weights)))


class MSELoss(_Loss):
    """The squared error."""

    def build(self, loss_input_name: str, target_name: str | None = "target") -> str:
        return self._reduced(blocks.Pow(2)(blocks.Sub()(loss_input_name, _target(loss_input_name, target_name))))


class L1Loss(_Loss):
    """The absolute error."""

    def build(self, loss_input_name: str, target_name: str | None = "target") -> str:
        return self._reduced(blocks.Abs()(blocks.Sub()(loss_input_name, _target(loss_input_name, target_name))))


class BCEWithLogitsLoss(_Loss):
    """The binary cross-entropy of logits. `weight` scales each term, and `pos_weight` that of a positive target."""

    def __init__(self, weight: Any = None, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(reduction)
        self._weight = weight
        self._pos_weight = pos_weight

    def build(self, loss_input_name: str, target_name: str | None = "target") -> str:
        target = _target(loss_input_name, target_name)
        add_node = current().add_node
        # Softplus is the logarithm of a sigmoid without its overflow.
        if_positive = add_node("Mul", add_node("Softplus", add_node("Neg", loss_input_name)), target)
        complement = add_node("Sub", current().add_constant(1), target)
        if_negative = add_node("Mul", add_node("Softplus", loss_input_name), complement)
        terms = add_node("Add", _weighted(if_positive, self._pos_weight), if_negative)
        return self._reduced(_weighted(terms, self._weight))


class CrossEntropyLoss(_Loss):
    """The cross-entropy of logits whose second axis has the classes. `weight` has a factor for each class."""

    def __init__(self, weight: Any = None, reduction: str = "mean", ignore_index: int | None = None) -> None:
        super().__init__(reduction)
        self._weight = weight
        self._ignore_index = ignore_index

    def build(self, scores_input_name: str, labels_name: str = "labels") -> str:
        model = current()
        if not model.has(labels_name):
            labels = model.add_input_like(scores_input_name, labels_name).type.tensor_type
            labels.elem_type = onnx.TensorProto.INT64
            if len(labels.shape.dim) < 2:
                raise InvalidModelError(f"{scores_input_name!r} has no axis of classes after its batch")
            del labels.shape.dim[1]
        weights = [] if self._weight is None else [model.add_constant(as_numbers("weight", self._weight))]
        attributes = {"reduction": self._reduction, "ignore_index": self._ignore_index}
        return model.add_node("SoftmaxCrossEntropyLoss", scores_input_name, labels_name, *weights, **attributes)

"""Blocks that append nodes to a model, for custom losses. They need the package `onnx` once they are called.

class Distance(onnxblock.TrainingBlock):
    def build(self, output):
        return onnxblock.loss.L1Loss()(output)

block = Distance()
block.requires_grad("weight")
with onnxblock.base(model):
    block("output")
training_model, eval_model = block.to_model_proto()
"""

from onnx_qat.training.onnxblock import blocks, loss, optim
from onnx_qat.training.onnxblock._model import base, empty_base
from onnx_qat.training.onnxblock.blocks import Block
from onnx_qat.training.onnxblock.checkpoint_utils import load_checkpoint_to_model, save_checkpoint
from onnx_qat.training.onnxblock.onnxblock import ForwardBlock, TrainingBlock

__all__ = [
    "Block",
    "ForwardBlock",
    "TrainingBlock",
    "base",
    "blocks",
    "empty_base",
    "load_checkpoint_to_model",
    "loss",
    "optim",
    "save_checkpoint",
]

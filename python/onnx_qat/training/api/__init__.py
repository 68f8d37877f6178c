"""Trains with the artifacts that `generate_artifacts` wrote, here or in ONNX Runtime.

state = CheckpointState.load_checkpoint("checkpoint")
module = Module("training_model.onnx", state, "eval_model.onnx")
optimizer = Optimizer("optimizer_model.onnx", module)
for inputs, labels in batches:
    loss = module(inputs, labels)
    optimizer.step()
    module.lazy_reset_grad()
"""

from onnx_qat.training.api.checkpoint_state import CheckpointState
from onnx_qat.training.api.lr_scheduler import LinearLRScheduler
from onnx_qat.training.api.module import Module
from onnx_qat.training.api.optimizer import Optimizer

__all__ = ["CheckpointState", "LinearLRScheduler", "Module", "Optimizer"]

"""Changes the learning rate from step to step."""

from onnx_qat import _native
from onnx_qat.errors import InvalidOptionError
from onnx_qat.training.api.optimizer import Optimizer


class LinearLRScheduler:
    """Raises an optimizer's rate from 0 to `initial_lr` during the warm-up, and lowers it to 0 at the last step.

    It sets the rate at once, and again on each `step`, from the number of updates that the optimizer has made. The
    smaller count is the warm-up: onnxruntime-training 1.19.2 mixes up the two, so scripts have them in either order.
    """

    def __init__(self, optimizer: Optimizer, warmup_step_count: int, total_step_count: int, initial_lr: float) -> None:
        self._warmup, self._total = sorted((int(warmup_step_count), int(total_step_count)))
        if self._warmup < 0:
            raise InvalidOptionError(f"a count of steps cannot be {self._warmup}")
        self._optimizer = optimizer
        self._peak = initial_lr
        self.step()

    def step(self) -> None:
        """Sets the rate for the optimizer's next update."""
        completed = self._optimizer._state._state.step()
        self._optimizer.set_learning_rate(_native.linear_rate(self._peak, self._warmup, self._total, completed))

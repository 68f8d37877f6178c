"""Updates the parameters."""

import math

from onnx_qat import _native
from onnx_qat._options import PathLike
from onnx_qat.errors import InvalidOptionError
from onnx_qat.training.api.module import Module


class Optimizer:
    """Runs an optimizer graph on a module's state, which holds the moments and the rate. That starts at 0.001."""

    def __init__(self, optimizer_uri: PathLike, module: Module) -> None:
        if not isinstance(module, Module):
            raise InvalidOptionError(f"`module` must be a Module of onnx_qat.training, not {type(module)}")
        with module._state._in_use():
            self._optimizer = _native.Optimizer(optimizer_uri, module._module)
        self._state = module._state

    def step(self) -> None:
        """Makes one update with the state's gradients. It does not reset them."""
        with self._state._in_use():
            self._optimizer.step(self._state._learning_rate)

    def set_learning_rate(self, learning_rate: float) -> None:
        """Sets the rate of the following steps."""
        if not 0 <= learning_rate < math.inf:
            raise InvalidOptionError(f"`learning_rate` must be finite and not negative, but is {learning_rate}")
        self._state._learning_rate = float(learning_rate)

    def get_learning_rate(self) -> float:
        """Returns the rate of the next step."""
        return self._state._learning_rate

"""The parameters, gradients, moments and properties of a run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_qat import _native
from onnx_qat._options import PathLike
from onnx_qat.errors import InvalidOptionError, UnknownNameError

Property = int | float | str


class CheckpointState:
    """All that a checkpoint holds, and the gradients. `Module` and `Optimizer` work on it in place."""

    def __init__(self, state: _native.State) -> None:
        self._state = state
        self._trains = dict(state.parameters())
        self._lent: dict[tuple[str, bool], NDArray[Any]] = {}
        """The copies that the user has got since the state was last used, by name and whether they are gradients."""

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: PathLike) -> "CheckpointState":
        """Reads a checkpoint."""
        return cls(_native.State.load(checkpoint_uri))

    @classmethod
    def save_checkpoint(
        cls, state: "CheckpointState", checkpoint_uri: PathLike, include_optimizer_state: bool = False
    ) -> None:
        """Writes a checkpoint. If that fails, any earlier one is still there."""
        state._settled().save(checkpoint_uri, bool(include_optimizer_state), False)

    @property
    def parameters(self) -> "Parameters":
        """The trainable and the frozen parameters."""
        return Parameters(self)

    @property
    def properties(self) -> "Properties":
        """The user's own values, which are saved with the state."""
        return Properties(self._state)

    def _lend(self, name: str, is_gradient: bool) -> NDArray[Any]:
        """Returns a copy that stands for the values until the state is next used, as they may lie on a GPU."""
        if (name, is_gradient) not in self._lent:
            self._lent[name, is_gradient] = self._state.get(name, is_gradient)
        return self._lent[name, is_gradient]

    def _settled(self) -> _native.State:
        """Takes over what the user has written into the copies, and returns the state."""
        while self._lent:
            (name, is_gradient), array = self._lent.popitem()
            if not np.array_equal(array, self._state.get(name, is_gradient)):
                self._state.set(name, is_gradient, array)
        return self._state


class Parameter:
    """One tensor of a state."""

    def __init__(self, state: CheckpointState, name: str) -> None:
        self._state = state
        self._name = name

    @property
    def name(self) -> str:
        """Its initializer's name."""
        return self._name

    @property
    def requires_grad(self) -> bool:
        """Whether it trains."""
        return self._state._trains[self._name]

    @property
    def data(self) -> NDArray[Any]:
        """Its values. Changes to the array count if they are made before the next step or save."""
        return self._state._lend(self._name, False)

    @data.setter
    def data(self, value: Any) -> None:
        self._state._state.set(self._name, False, value)
        self._state._lent.pop((self._name, False), None)

    @property
    def grad(self) -> NDArray[Any] | None:
        """Its gradient, summed since the last reset, or None if it is frozen. Changes count as those to `data` do."""
        return self._state._lend(self._name, True) if self.requires_grad else None

    def __repr__(self) -> str:
        return f"Parameter(name={self.name}, requires_grad={self.requires_grad})"


class Parameters:
    """The parameters of a state by name. Iteration gives pairs of a name and a parameter."""

    def __init__(self, state: CheckpointState) -> None:
        self._state = state

    def __getitem__(self, name: str) -> Parameter:
        if name not in self:
            raise UnknownNameError(f"the checkpoint has no parameter {name!r}")
        return Parameter(self._state, name)

    def __setitem__(self, name: str, value: Any) -> None:
        self[name].data = value

    def __contains__(self, name: object) -> bool:
        return name in self._state._trains

    def __iter__(self) -> Iterator[tuple[str, Parameter]]:
        return ((name, self[name]) for name in self._state._trains)

    def __len__(self) -> int:
        return len(self._state._trains)

    def __repr__(self) -> str:
        return repr(list(self._state._trains))


class Properties:
    """Integers of 64 bits, floats of 32 and texts by name. Iteration gives pairs of a name and a value."""

    def __init__(self, state: _native.State) -> None:
        self._state = state

    def __getitem__(self, name: str) -> Property:
        if name not in self:
            raise UnknownNameError(f"the checkpoint has no property {name!r}")
        return dict(iter(self))[name]

    def __setitem__(self, name: str, value: Property) -> None:
        # A loss is an array without axes.
        plain = value.item() if isinstance(value, np.generic | np.ndarray) and value.size == 1 else value
        if not isinstance(plain, Property) or (isinstance(plain, int) and not -(2**63) <= plain < 2**63):
            raise InvalidOptionError(f"the property {name!r} must be an int64, a float or a str, not {value!r}")
        self._state.set_property(name, plain)

    def __contains__(self, name: object) -> bool:
        return name in dict(iter(self))

    def __iter__(self) -> Iterator[tuple[str, Property]]:
        return iter(self._state.properties())

    def __len__(self) -> int:
        return len(self._state.properties())

    def __repr__(self) -> str:
        return repr(dict(iter(self)))

"""The parameters, gradients, moments and properties of a run."""

import contextlib
import weakref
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
        """The copies that the user may hold, by name and whether they are gradients."""
        self._learning_rate = 0.001

    @classmethod
    def load_checkpoint(cls, checkpoint_uri: PathLike) -> "CheckpointState":
        """Reads a checkpoint."""
        return cls(_native.State.load(checkpoint_uri))

    @classmethod
    def save_checkpoint(
        cls, state: "CheckpointState", checkpoint_uri: PathLike, include_optimizer_state: bool = False
    ) -> None:
        """Writes a checkpoint. If that fails, any earlier one is still there."""
        with state._in_use():
            state._state.save(checkpoint_uri, bool(include_optimizer_state), False)

    @property
    def parameters(self) -> "Parameters":
        """The trainable and the frozen parameters."""
        return Parameters(self)

    @property
    def properties(self) -> "Properties":
        """The user's own values, which are saved with the state."""
        return Properties(self._state)

    def _lend(self, name: str, is_gradient: bool) -> NDArray[Any]:
        """Returns a copy that acts as a view of the values, which may lie on a GPU."""
        if (name, is_gradient) not in self._lent:
            # It owns its memory, so that a slice of it keeps it alive.
            self._lent[name, is_gradient] = self._state.get(name, is_gradient).copy()
        return self._lent[name, is_gradient]

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """Takes over what the user has written into the copies, and afterwards renews those that are still held."""
        for key in self._lent:
            if not np.array_equal(self._lent[key], self._state.get(*key)):
                self._state.set(*key, self._lent[key])
        references = {key: weakref.ref(array) for key, array in self._lent.items()}
        self._lent.clear()
        try:
            yield
        finally:
            for key, reference in references.items():
                if (array := reference()) is not None:
                    array[...] = self._state.get(*key)
                    self._lent[key] = array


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
        """Its values. As a view does, the array follows the steps, and may be written to."""
        return self._state._lend(self._name, False)

    @data.setter
    def data(self, value: Any) -> None:
        with self._state._in_use():
            self._state._state.set(self._name, False, value)

    @property
    def grad(self) -> NDArray[Any] | None:
        """Its gradient, summed since the last reset, or None if it is frozen. It is a view, as `data` is."""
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

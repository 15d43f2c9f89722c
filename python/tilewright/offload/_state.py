"""An optimizer's `state`, whose tensors may be in a store until something asks for them."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from tilewright import _core
from tilewright._torch import Tensor
from tilewright._torch_private import aliases
from tilewright.offload._cap import Cap

#: Smaller tensors stay, since each transfer has a fixed cost.
_MIN_BYTES = 16 << 10


class _Moved(NamedTuple):
    item: _core.offload.StateItem
    layout: aliases.Layout
    nbytes: int


def _values_of(state: Mapping[Any, Any], parameter: Any) -> list[Any]:
    entry = (state.entries if isinstance(state, MovableState) else state).get(parameter)
    return list(entry.values()) if isinstance(entry, dict) else []


def _size(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_size, value))
    is_known = isinstance(value, _Moved) or (isinstance(value, Tensor) and aliases.is_plain(value))
    return value.nbytes if is_known else 0


def bytes_of(state: Mapping[Any, Any], parameter: Any) -> int:
    """The size of a parameter's state, wherever it is. This reads nothing back."""
    return sum(map(_size, _values_of(state, parameter)))


def items_of(state: Mapping[Any, Any], parameters: list[Tensor]) -> list[_core.offload.StateItem]:
    values = (value for each in parameters for value in _values_of(state, each))
    return [value.item for value in values if isinstance(value, _Moved)]


class MovableState(MutableMapping[Any, Any]):
    """As `defaultdict(dict)`. Whatever looks at a parameter's state brings it back to memory."""

    def __init__(self, entries: Mapping[Any, Any], cap: Cap) -> None:
        self.entries, self._cap = defaultdict(dict, entries), cap

    def __getitem__(self, parameter: Any) -> Any:
        entry = self.entries[parameter]
        for name, value in list(entry.items()) if isinstance(entry, dict) else ():
            if isinstance(value, _Moved):
                storage = self._cap.state_store.get(value.item, self._cap.stream)
                entry[name] = aliases.view_of(storage, value.layout)
        return entry

    def __setitem__(self, parameter: Any, entry: Any) -> None:
        self.entries[parameter] = entry

    def __delitem__(self, parameter: Any) -> None:
        del self.entries[parameter]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    # The inherited methods would make an entry for a missing key.

    def __contains__(self, parameter: Any) -> bool:
        return parameter in self.entries

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self[parameter] if parameter in self.entries else default

    def setdefault(self, parameter: Any, default: Any = None) -> Any:
        self.entries.setdefault(parameter, default)
        return self[parameter]

    def pop(self, parameter: Any, *default: Any) -> Any:
        self.get(parameter)
        return self.entries.pop(parameter, *default)

    def clear(self) -> None:
        self.entries.clear()

    def copy(self) -> defaultdict[Any, Any]:
        return defaultdict(dict, self.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def move_out(self, parameter: Tensor) -> None:
        """Starts the writes. State that the program holds, as in a `state_dict`, stays."""
        entry, lone = self.entries.get(parameter), object()
        if not isinstance(entry, dict) or sys.getrefcount(entry) > sys.getrefcount(lone) + 1:
            return
        store = self._cap.state_store
        for name in entry:
            if self._can_move(entry[name]):
                # No variable may refer to the tensor, or its storage would count as shared.
                entry[name] = self._adopt(entry[name])
            if isinstance(entry[name], _Moved):
                store.move_out(entry[name].item, self._cap.stream)

    def _can_move(self, value: Any) -> bool:
        is_plain = type(value) is Tensor and aliases.is_plain(value) and not value.requires_grad
        return bool(is_plain and value.device == self._cap.device and value.nbytes >= _MIN_BYTES)

    def _adopt(self, tensor: Tensor) -> _Moved:
        item = self._cap.state_store.adopt(tensor.untyped_storage())
        return _Moved(item, aliases.layout_of(tensor), tensor.nbytes)

    def flush(self) -> None:
        """Waits for the writes."""
        self._cap.state_store.flush(self._cap.stream)
        if reason := self._cap.state_store.take_warning():
            warnings.warn(
                f"{reason}. Optimizer state that cannot move stays in memory, so the cap may be "
                "exceeded.",
                RuntimeWarning,
                stacklevel=2,
            )

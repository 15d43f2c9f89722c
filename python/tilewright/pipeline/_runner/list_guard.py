"""Stops a microbatch from reading a Python list that has an item for each row of the batch.

Such a list cannot be split, since it may be a setting that only happens to be as long as the batch.
Nor can it be refused at once, since batches often carry names that no stage reads.
"""

import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.batch import INPUTS, TARGET, Batch
from tilewright.pipeline._runner.containers import Leaf, flatten

_MAX_CACHED_STRUCTURES = 1024


class UndividedList:
    """A placeholder that raises when read. It is not a list subclass, which C code could read."""

    def __init__(self, name: str, original: Sequence[Any]) -> None:
        self._name, self.original = name, original

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` chooses the branch that reads a list."""
        return type(self.original)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return UndividedList, (self._name, self.original)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ArgumentError(
            f"{self._name} is a {type(self.original).__name__} as long as the batch, and every "
            "microbatch would read all of it. If it has an item for each row, give a tensor or a "
            "NumPy array, which may hold strings and objects. If it is a setting, keep it in the "
            "module or loss that reads it"
        )

    __len__ = __iter__ = __reversed__ = __getitem__ = __contains__ = __array__ = _refuse
    __eq__ = __hash__ = __add__ = __radd__ = __mul__ = __rmul__ = _refuse
    copy = count = index = pop = _refuse


class ListGuard:
    """Remembers the structure of earlier batches, which tells some settings from lists of rows."""

    def __init__(self) -> None:
        self._rows_by_structure: dict[int, set[int]] = {}

    def guard(self, batch: Batch, sizes: Sequence[int]) -> Batch:
        """`batch` with a placeholder for each list that may have an item for each row."""
        rows = sum(sizes)
        if len(sizes) == 1 or all(leaf.rows == rows for leaf in batch.leaves):
            return batch
        if self._keeps_its_structure(batch, rows):
            return batch

        def may_have_rows(value: object) -> bool:
            return value is not batch.inputs and _may_have_rows(value, rows)

        def guarded(name: str, tree: Any) -> Any:
            leaves, build = flatten(name, tree, may_have_rows)
            matches = [may_have_rows(leaf.value) for leaf in leaves]
            settings = _settings([e for e, s in zip(leaves, matches, strict=True) if not s], rows)
            return build(
                UndividedList(path, value) if matched and holder not in settings else value
                for (path, value, holder), matched in zip(leaves, matches, strict=True)
            )

        keywords = {name: guarded(name, value) for name, value in batch.keywords.items()}
        inputs, target = guarded(INPUTS, batch.inputs), guarded(TARGET, batch.target)
        return Batch(inputs, target, keywords, batch.has_loss)

    def _keeps_its_structure(self, batch: Batch, rows: int) -> bool:
        """Whether the batch's lists had these lengths in a batch with another number of rows."""
        if len(self._rows_by_structure) == _MAX_CACHED_STRUCTURES:
            self._rows_by_structure.clear()
        structure = hash(tuple(leaf.name for leaf in batch.leaves))
        seen = self._rows_by_structure.setdefault(structure, set())
        seen.add(rows)
        return len(seen) > 1


def _may_have_rows(value: object, rows: int) -> bool:
    if not isinstance(value, list | tuple | range) or len(value) != rows:
        return False
    kinds = {float if isinstance(e, numbers.Real) else type(e) for e in value if e is not None}
    if isinstance(value, tuple) and (type(value) is not tuple or len(kinds) > 1 or Tensor in kinds):
        return False  # a shape, a record, or a pair such as a cosine and a sine
    leaves, _ = flatten("", value)
    if any(isinstance(each.value, Tensor) and each.value.requires_grad for each in leaves):
        return False
    return {each.rows for each in leaves} - {None, 1} != {rows}  # otherwise each item is split


def _settings(others: list[Leaf], rows: int) -> set[str]:
    """The holders, such as dataclasses, whose other members show no sign of the batch's rows."""
    holders = {each.holder for each in others if each.holder is not None}
    return holders - {each.holder for each in others if each.rows == rows}

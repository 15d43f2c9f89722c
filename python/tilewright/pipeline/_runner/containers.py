"""Finds the tensors and arrays in the containers that a batch may come in."""

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn

from tilewright._errors import ArgumentError
from tilewright._torch_private import trees

Build = Callable[[Iterator[Any]], Any]


class Leaf(NamedTuple):
    name: str
    value: Any
    # The name of the outermost enclosing object that is not a tuple, list or dict, or else of the
    # leaf itself if that is an array. A holder may be a lookup table or a configuration, so it is
    # split only if it has the batch's rows.
    holder: str | None

    @property
    def rows(self) -> int | None:
        value = self.value
        return len(value) if isinstance(value, Tensor | numpy.ndarray) and value.ndim else None


def flatten(
    name: str,
    tree: Any,
    is_leaf: Callable[[Any], bool] = lambda _: False,
    holder: str | None = None,
    around: tuple[int, ...] = (),
) -> tuple[list[Leaf], Build]:
    """The leaves of `tree`, and a function that rebuilds it from an iterator of new leaves.

    `around` has the ids of the enclosing objects, since an object may refer to itself.
    """
    # Inside an object, `tree` is only our own list of its members.
    found, unflatten = trees.flatten(tree, lambda v: not (around and v is tree) and is_leaf(v))
    leaves: list[Leaf] = []
    builds: list[Build] = []
    for path, value in found:
        label = name + path
        members = None if id(value) in around or is_leaf(value) else _members(value)
        if members is None:
            is_array = isinstance(value, numpy.ndarray)
            leaves.append(Leaf(label, value, holder or (label if is_array else None)))
            builds.append(next)
        else:
            inner, build = flatten(label, members, is_leaf, holder or label, (*around, id(value)))
            leaves += inner
            builds.append(_builder(value, inner, build))
    return leaves, lambda values: unflatten([build(values) for build in builds])


def hidden_rows(leaf: Leaf) -> set[int]:
    """The lengths of the tensors and arrays that are attributes of an object we cannot rebuild."""
    if isinstance(leaf.value, Tensor | types.ModuleType) or callable(leaf.value):
        return set()
    inner, _ = flatten(leaf.name, _attributes(leaf.value))
    return {each.rows for each in inner if each.rows is not None}


def _attributes(value: Any) -> dict[str, Any]:
    slots = [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    found = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found | getattr(value, "__dict__", {})


def _members(value: Any) -> dict[Any, Any] | list[Any] | None:
    if isinstance(value, Tensor | nn.Module | type):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if issubclass(type(value), list | tuple | collections.UserList):  # an UndividedList is not
        return list(value)
    if dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
        return _attributes(value)
    return None


def _builder(original: Any, leaves: list[Leaf], build: Build) -> Build:
    def rebuild(values: Iterator[Any]) -> Any:
        own = [next(values) for _ in leaves]
        if all(value is leaf.value for value, leaf in zip(own, leaves, strict=True)):
            return original
        try:
            return _with_members(original, build(iter(own)))
        except Exception as error:
            raise ArgumentError(
                f"a {type(original).__name__} cannot be rebuilt around a microbatch ({error}); "
                "pass its tensors in a dict"
            ) from error

    return rebuild


def _with_members(original: Any, members: Any) -> Any:
    if isinstance(original, dict | collections.UserDict):
        result = copy.copy(original)
        for key, value in members.items():
            result[key] = value
            if key in getattr(result, "__dict__", ()):  # its items are its attributes too
                vars(result)[key] = value
        return result
    if isinstance(original, Mapping | list | tuple | collections.UserList):
        return type(original)(members)  # type: ignore[call-arg]
    result = copy.copy(original)
    for name, value in members.items():
        object.__setattr__(result, name, value)  # a dataclass may be frozen
    return result

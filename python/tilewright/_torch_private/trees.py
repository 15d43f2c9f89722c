"""Nested tuples, lists and dicts, and the containers that libraries register with PyTorch."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils import _pytree

from tilewright._torch_private.assumption import assumption

Flat = tuple[list[tuple[str, Any]], Callable[[Iterable[Any]], Any]]


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Flat:
    """Each leaf with its path, such as "[0]['x']", and a function to rebuild the tree."""
    _trees_flatten()
    # PyTorch leaves the predicate in a reference cycle, which would keep what it refers to alive.
    leaves, structure = _pytree.tree_flatten_with_path(tree, is_leaf and weakref.proxy(is_leaf))
    return [(_pytree.keystr(path), leaf) for path, leaf in leaves], structure.unflatten


@assumption("torch.utils._pytree opens tuples, lists and dicts")
def _trees_flatten() -> bool:
    leaves, build = flatten(({"x": [1]}, [4]), lambda value: value == [4])
    return leaves == [("[0]['x'][0]", 1), ("[1]", [4])] and build([2, 3]) == ({"x": [2]}, 3)

"""PyTorch's private API is used only in `tilewright._torch_private`."""

import ast
import functools
import re

import pytest
import torch

from support.paths import ROOT

PACKAGE = ROOT / "python" / "tilewright"
SOURCES = [path for path in sorted(PACKAGE.rglob("*.py")) if "_torch_private" not in path.parts]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@functools.cache
def private_members():
    """Of the kinds of object that PyTorch hands us."""
    x = torch.ones(1, requires_grad=True)
    objects = (
        x,
        x.untyped_storage(),
        x.exp().grad_fn,
        torch.autograd.function.BackwardCFunction,
        torch.autograd.Function,
        torch.nn.Module(),
        torch.optim.Optimizer,
        torch.amp.GradScaler("cpu"),
        torch.distributed.ProcessGroup,
        torch.ops.aten.add.Tensor,
    )
    return frozenset(filter(is_private, (name for each in objects for name in dir(each))))


def dotted(node):
    if isinstance(node, ast.Attribute):
        return [*dotted(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else ""]


def imports(tree):
    """The line, the full name, and the name that it binds."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = node.module.split(".") if getattr(node, "module", None) else []
            for alias in node.names:
                parts = alias.name.split(".")
                yield node.lineno, prefix + parts, alias.asname or parts[0]


def private_uses(source):
    tree = ast.parse(source)
    from_torch = {"torch", "Tensor"}
    members = private_members() if "torch" in source.lower() else ()  # else they are namesakes
    for line, path, bound in imports(tree):
        if path[0] == "torch":
            from_torch.add(bound)
            yield from ((line, part) for part in path if is_private(part))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = dotted(node.value)
            is_member = node.attr in members or node.attr.startswith("_saved_")
            if owner[0] in from_torch or (is_member and owner != ["self"]):
                yield node.lineno, node.attr
        elif isinstance(node, ast.Attribute) and node.attr == "f_locals":
            yield node.lineno, node.attr
        elif isinstance(node, ast.Call) and dotted(node.func)[-1] in (
            "getattr",
            "hasattr",
            "setattr",
        ):
            name = getattr(node.args[1], "value", None) if len(node.args) > 1 else None
            is_torchs = dotted(node.args[0])[0] in from_torch or name in members
            if isinstance(name, str) and is_private(name) and is_torchs:
                yield node.lineno, name


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.anything()",
        "torch.utils._pytree",
        "import torch._dynamo",
        "from torch.utils import _pytree as tree",
        "import torch.distributed as dist; dist._anything",
        "tensor._version",
        "self.tensor.untyped_storage()._cdata",
        "module._forward_hooks",
        "node._saved_weight",
        "getattr(tensor, '_base', None)",
        "hasattr(torch, '_anything')",
        "frame.f_locals",
    ],
)
def test_the_scan_finds(source):
    assert list(private_uses(f"import torch\n{source}"))


def test_the_scan_passes_what_is_public_or_ours():
    assert not list(private_uses("torch.__version__, self._version, offloader._reach, x.add_(1)"))


def test_the_python_has_none():
    found = [
        f"{path.relative_to(PACKAGE)}:{line}: {name}"
        for path in SOURCES
        for line, name in private_uses(path.read_text("utf-8"))
    ]
    assert not found, "\n".join(found)


def test_the_bindings_have_none():
    found = [
        f"{path.name}: {text}"
        for path in sorted((ROOT / "python" / "bindings").glob("*.cpp"))
        for text in re.findall(r'"([\w.]+)"', path.read_text("utf-8"))
        if text in private_members() or re.match(r"torch\.(\w+\.)*_", text)
    ]
    assert not found

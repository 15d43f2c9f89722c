"""Python's public names, and the command line."""

import argparse
import ast
import dataclasses
import importlib
import inspect

from tilewright import _cli

# Beside `__all__`: the names that load PyTorch on first use, or that would replace a builtin.
MODULES = {
    "tilewright": ["Operator", "Patch", "fit", "operator", "patch", "round"],
    "tilewright.nn": [],
    "tilewright.offload": [],
    "tilewright.ops": [],
    "tilewright.ops.pruned": [],
    "tilewright.pipeline": ["Runner", "auto", "profile"],
}
# What Python writes by itself, and its versions differ in.
IMPLIED = {"__new__", "__repr__", "__hash__", "__setattr__", "__delattr__", "__replace__"}


def members_of(kind):
    members = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("tilewright"):
            members |= vars(base)
    for name, member in members.items():
        is_special = name.endswith("__") and callable(member) and name not in IMPLIED
        if is_special or not name.startswith("_"):
            yield name, getattr(kind, name)


def objects():
    for path, lazy in MODULES.items():
        module = importlib.import_module(path)
        for name in [*module.__all__, *lazy]:
            value = getattr(module, name)
            yield f"{path}.{name}", value
            if inspect.isclass(value):
                yield from ((f"{path}.{name}.{each}", member) for each, member in members_of(value))


def parameters_of(function):
    """For each overload, without the types, whose spelling depends on the versions of others."""
    if overloads := getattr(function, "__nb_signature__", None):
        for text in function.__doc__.splitlines()[: len(overloads)]:
            arguments = ast.parse(f"def {text}: ...").body[0].args
            for node in ast.walk(arguments):
                node.annotation = None
            yield f"({ast.unparse(arguments)})"
    elif callable(function) and not inspect.isclass(function):
        bare = inspect.signature(function).parameters.values()
        yield str(inspect.Signature([each.replace(annotation=each.empty) for each in bare]))
    else:
        yield ""


def commands(parser):
    yield parser.prog
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from commands(command)
        else:
            yield from (f"{parser.prog} {flag}" for flag in action.option_strings or [action.dest])


def declarations():
    for name, value in objects():
        yield from (name + parameters for parameters in parameters_of(value))
        if inspect.isclass(value) and dataclasses.is_dataclass(value):
            fields = (field.name for field in dataclasses.fields(value))
            yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))
    yield from commands(_cli.parser())

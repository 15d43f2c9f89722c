"""The type stubs, which are written by hand, describe the module."""

import ast
import enum
import inspect
import pathlib

import tilewright as tw
from tilewright import _core

FOLDER = pathlib.Path(tw.__file__).with_name("_core")
STUB = ast.parse((FOLDER / "__init__.pyi").read_text() + (FOLDER / "functions.pyi").read_text())

# The front end gives these a meaning inside kernels, so they need not exist.
TRACED = {"__len__", "__iter__"}
IMPLIED = {"__init__", "__new__", "__repr__", "__str__", "__hash__"}


def declared(body):
    names = {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.target.id for node in body if isinstance(node, ast.AnnAssign)}
    return names | {node.targets[0].id for node in body if isinstance(node, ast.Assign)}


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_stub_has_the_modules_names():
    names = {name for name, value in vars(_core).items() if not inspect.ismodule(value)}
    assert public(declared(STUB.body)) == public(names)


def test_the_stub_has_each_classs_members():
    for node in STUB.body:
        if isinstance(node, ast.ClassDef):
            members = vars(kind := getattr(_core, node.name))
            actual = public(members) | {name for name in members if callable(members[name])}
            if isinstance(kind, enum.EnumMeta):
                actual = public(actual) | set(kind.__members__)
            assert declared(node.body) - TRACED - IMPLIED == actual - TRACED - IMPLIED, node.name


def test_the_stub_has_each_public_functions_parameters():
    for node in STUB.body:
        if isinstance(node, ast.FunctionDef) and vars(tw).get(node.name) is vars(_core)[node.name]:
            signature = getattr(_core, node.name).__doc__.splitlines()[0]
            actual = ast.parse(f"def {signature}: ...").body[0].args
            assert [arg.arg for arg in node.args.args] == [arg.arg for arg in actual.args]
            assert len(node.args.defaults) == len(actual.defaults), node.name

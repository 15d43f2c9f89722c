"""Making instances of Python classes inside a kernel, and assigning their attributes."""

import dataclasses
import inspect
from types import FunctionType, MemberDescriptorType
from typing import Any

from tilewright._frontend.errors import fail
from tilewright._frontend.frame import Trace
from tilewright._frontend.objects import attribute, class_member, inline_special, python_method
from tilewright._frontend.values import MISSING, Instance, class_of


def construct(trace: Trace, kind: type, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls a class, by inlining its `__new__` and its `__init__`."""
    new = trace.captures.read(getattr, kind, "__new__")
    instance = inline_special(trace, new, kind, *arguments, **keywords)
    if issubclass(class_of(instance), kind) and (
        init := python_method(trace, instance, "__init__")
    ):
        inline_special(trace, init, instance, *arguments, **keywords)
    return instance


def new_instance(trace: Trace, kind: type, /, *arguments: Any, **keywords: Any) -> Instance:
    """`object.__new__`."""
    for name in ("__getattr__", "__getattribute__", "__del__"):
        if class_member(trace, kind, name) is not vars(object).get(name, MISSING):
            fail(f"a kernel cannot make a {kind.__name__}, which has {name}; use a named tuple")
    object.__new__(kind, *arguments, **keywords)  # raises for an abstract class or stray arguments
    return trace.heap.new(Instance(kind))


def set_attribute(trace: Trace, owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, Instance) and (method := python_method(trace, owner, "__setattr__")):
        trace.call(method, owner, name, value)
    else:
        set_field(trace, owner, name, value)


def set_field(trace: Trace, owner: Any, name: str, value: Any) -> None:
    """`object.__setattr__`."""
    if not isinstance(owner, Instance) or not isinstance(name, str):
        fail(
            "a kernel cannot assign to an attribute, except of an instance that it has made and "
            "named; write results to a tensor argument"
        )
    member = class_member(trace, owner.kind, name)
    if hasattr(type(member), "__set__") and not isinstance(member, MemberDescriptorType):
        fail(f"a kernel cannot assign to the descriptor '{name}'; assign to a plain attribute")
    trace.heap.change(owner)
    owner.fields[name] = value


def is_dataclass_init(function: FunctionType) -> bool:
    """Whether `function` is an `__init__` that `dataclasses` has generated, which has no source."""
    code = function.__code__
    is_generated = "__create_fn__" in getattr(code, "co_qualname", "__create_fn__")  # Python 3.11+
    return (code.co_name, code.co_filename) == ("__init__", "<string>") and is_generated


def init_dataclass(
    trace: Trace, init: Any, owner: Any, /, *arguments: Any, **keywords: Any
) -> None:
    """Does what the generated `__init__` of a dataclass does."""
    kind: Any = next(b for b in class_of(owner).__mro__ if vars(b).get("__init__") is init)
    trace.captures.pin(init)
    signature = inspect.signature(init)
    given = signature.bind(owner, *arguments, **keywords).arguments
    store = set_field if kind.__dataclass_params__.frozen else set_attribute
    fields, init_only = dataclasses.fields(kind), []
    for name, field in kind.__dataclass_fields__.items():
        if name in given:
            value = given[name]
        elif field.default_factory is not dataclasses.MISSING:
            value = trace.call(trace.captures.read(getattr, field, "default_factory"))
        else:
            value = trace.captures.read(getattr, field, "default")
        if field in fields and value is not dataclasses.MISSING:
            store(trace, owner, name, value)
        elif name in signature.parameters:
            init_only.append(value)
    if hasattr(kind, "__post_init__"):
        trace.call(attribute(trace, owner, "__post_init__"), *init_only)

"""Another `forward` for one module. Its class, and so every other instance, stays as it is."""

import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from tilewright._torch_private import modules
from tilewright._torch_private.modules import Module

Forward = Callable[..., Any]


def _class_forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Looks it up at each call, since a library may replace it later."""
    return type(module).forward(module, *args, **kwargs)


class Override:
    """Puts `self.forward` in the place of a module's. Copies and pickles of it get the old one.

    Other libraries wrap `forward` too, so it remains a bound method with the same signature.
    """

    #: What `print(patch)` shows.
    description: str
    is_removed = False

    def __init__(self, module: Module, **attributes: Any) -> None:
        """`attributes` are set too, and are restored and left out of copies in the same way."""
        if earlier := _carried_by(module):  # by a copy that took the original's attributes
            earlier._restore(vars(module), module)
        self._module: Callable[[], Module | None] = weakref.ref(module)
        function = module.forward.__func__  # type: ignore[attr-defined]
        self.stock: Forward = _class_forward if function is type(module).forward else function

        @functools.wraps(function)
        def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            run = self.forward if module is self._module() else self.stock
            return run(module, *args, **kwargs)

        def __getstate__(module: Module) -> Any:
            state = dict(type(module).__getstate__(module))  # type: ignore[no-untyped-call]
            self._restore(state, module)
            return state

        def replicate(module: Module) -> Module:
            replica: Module = getattr(type(module), modules.REPLICATE)(module)
            self._restore(vars(replica), replica)
            return replica

        forward.__name__ = "forward"  # a bound method is pickled by its name
        vars(__getstate__).update(override=self)
        self._methods: dict[str, Forward] = {
            "forward": forward,
            "__getstate__": __getstate__,
            modules.REPLICATE: replicate,
        }
        self._attributes = attributes
        self._forward_attribute = function if "forward" in vars(module) else None
        self._replaced = {name: vars(module)[name] for name in attributes if name in vars(module)}
        methods = {name: MethodType(each, module) for name, each in self._methods.items()}
        vars(module).update(methods, **attributes)

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def obstacle(self, module: Any) -> str | None:
        """Why a call would now run the module's own code, if it would."""
        return None

    def remove(self) -> None:
        if (module := self._module()) is not None:
            self._restore(vars(module), module)
        # A `forward` that another library has wrapped stays in place, and only passes calls on.
        self._module, self.is_removed = lambda: None, True

    def _restore(self, state: dict[str, Any], module: Module) -> None:
        for name, function in self._methods.items():
            if getattr(state.get(name), "__func__", None) is function:
                del state[name]
        if self._forward_attribute:
            state.setdefault("forward", MethodType(self._forward_attribute, module))
        for name, value in self._attributes.items():
            if state.get(name) is value:
                del state[name]
                state.update({name: self._replaced[name]} if name in self._replaced else {})


def _carried_by(module: Module) -> Override | None:
    return getattr(vars(module).get("__getstate__"), "override", None)


def override_of(module: Module) -> Override | None:
    found = _carried_by(module)
    return found if found and found._module() is module else None


def has_method(module: Module) -> bool:
    """Whether `module.forward` is a method of `module`, as an Override needs."""
    return isinstance(module.forward, MethodType) and module.forward.__self__ is module


def has_own_forward(module: Module) -> bool:
    """Whether `module` runs its class's `forward`, apart from an Override."""
    found = _carried_by(module)
    function = getattr(module.forward, "__func__", None)
    if found and function is found._methods["forward"]:
        return found.stock is _class_forward
    return has_method(module) and function is type(module).forward

"""Takes over calls of modules, ahead of their hooks."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tilewright._torch import torch
from tilewright._torch_private.assumption import assumption

#: Gets the module, a function that makes the real call, and the call's arguments and keywords.
Handler = Callable[[torch.nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_OVERRIDE = "_compiled_call_impl"  # where `Module.compile` puts its function


@contextlib.contextmanager
def intercepted(modules: Iterable[torch.nn.Module], handler: Handler) -> Iterator[None]:
    """Within the block, a call of one of `modules` returns what `handler` does."""
    _calls_can_be_replaced()

    def replacement(module: torch.nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(module, call, args, kwargs)

    previous = {module: vars(module).get(_OVERRIDE) for module in modules}
    try:
        for module, call in previous.items():
            vars(module)[_OVERRIDE] = functools.partial(
                replacement, module, call or module._call_impl
            )
        yield
    finally:
        for module, call in previous.items():
            vars(module).pop(_OVERRIDE, None)
            if call is not None:
                vars(module)[_OVERRIDE] = call


@assumption("a module's call, with its hooks, can be replaced as Module.compile does")
def _calls_can_be_replaced() -> bool:
    module = torch.nn.Identity()
    module.register_forward_hook(lambda _module, _args, output: output + 1)
    with intercepted([module], lambda _module, call, args, _kwargs: 10 * call(*args)):
        during = module(1)
    return bool((during, module(1)) == (20, 2))

"""How the parameters of an operator's functions match up."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterable
from typing import Any

from tilewright._errors import ArgumentError
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dispatcher

_EMPTY = inspect.Parameter.empty


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(function).parameters.values())
    if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise ArgumentError(
            f"{getattr(function, '__name__', function)} has *args or **kwargs, but an operator "
            "matches parameters by name; pass several tensors as a list"
        )
    return parameters


def by_position(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with its keyword-only parameters taken by position too."""
    keywords = [p.name for p in named_parameters(function) if p.kind is p.KEYWORD_ONLY]
    if not keywords:
        return function
    split = -len(keywords)
    return lambda *args: function(*args[:split], **dict(zip(keywords, args[split:], strict=True)))


class Names(typing.Protocol):
    """What autograd needs to know of an operator, or of a kernel that returns tensors."""

    @property
    def name(self) -> str: ...
    @property
    def inputs(self) -> tuple[str, ...]: ...
    @property
    def outputs(self) -> tuple[str, ...]: ...
    @property
    def mutated(self) -> tuple[str, ...]: ...
    @property
    def returns_tuple(self) -> bool: ...


class Signature:
    """The declaration's parameters are the inputs, and the kernel's others are the outputs."""

    def __init__(
        self,
        declaration: Callable[..., Any],
        kernel: Callable[..., None],
        mutates_args: Iterable[str],
    ) -> None:
        self.name = declaration.__name__
        parameters = named_parameters(declaration)
        self.inputs = tuple(p.name for p in parameters)
        self.defaults = {p.name: p.default for p in parameters if p.default is not _EMPTY}

        hints = typing.get_type_hints(declaration)
        if missing := [name for name in (*self.inputs, "return") if name not in hints]:
            raise ArgumentError(f"{self.name} needs a type annotation for {', '.join(missing)}")
        returned = hints["return"]
        members = typing.get_args(returned)
        self.returns_tuple = typing.get_origin(returned) is tuple and len(members) > 1
        self._types = {name: self._schema_type(name, hints[name]) for name in self.inputs}
        #: The inputs that the kernel writes.
        self.mutated = self._checked_mutated(mutates_args)
        results = members if self.returns_tuple else [returned]
        if returned is type(None) and self.mutated:
            results = []
        # The schema has no defaults, because the dispatcher drops arguments that equal theirs.
        inputs = ", ".join(map(self._schema_argument, self.inputs))
        self.schema = f"({inputs}) -> {self._output_schema(results)}"

        wanted = named_parameters(kernel)
        others = [p for p in wanted if p.name not in self.inputs]
        outputs, options = others[: len(results)], others[len(results) :]
        if len(outputs) < len(results) or any(p.default is _EMPTY for p in options):
            raise ArgumentError(
                f"{self.name} returns {len(results)} output(s), but its kernel has {len(others)} "
                f"parameter(s) that are not named like an input: {[p.name for p in others]}"
            )
        self.outputs = tuple(p.name for p in outputs)
        self.kernel_defaults = tuple(p.default for p in options)
        names = [*self.inputs, *(p.name for p in others)]
        #: For each of the kernel's parameters, its index in inputs + outputs + kernel_defaults.
        self.kernel_order = [names.index(p.name) for p in wanted]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Every input, in order. Quicker than `inspect`, and torch.compile can trace it."""
        rest = self.inputs[len(args) :]
        given = {**self.defaults, **kwargs}
        if len(args) > len(self.inputs):
            problem = f"{len(args)} arguments are too many"
        elif unexpected := [name for name in kwargs if name not in rest]:
            problem = f"{unexpected[0]} is unknown, or given twice"
        elif missing := [name for name in rest if name not in given]:
            problem = f"{missing[0]} is missing"
        else:
            return (*args, *[given[name] for name in rest])
        raise ArgumentError(f"{self.name}({', '.join(self.inputs)}): {problem}")

    def tensors_in(self, inputs: tuple[Any, ...]) -> list[Tensor]:
        """The tensors among `inputs`, which must be where the annotations say that they are."""
        tensors = []
        for (name, kind), value in zip(self._types.items(), inputs, strict=True):
            if kind == "Tensor" or (kind == "Tensor?" and value is not None):
                tensors.append(self._tensor(name, value))
            elif not kind.startswith("Tensor"):
                if isinstance(value, Tensor):
                    self._refuse(name, value, "a plain Python value")
            elif isinstance(value, (list, tuple)):
                tensors += [
                    self._tensor(f"{name}[{i}]", member)
                    for i, member in enumerate(value)
                    if member is not None or "?[]" not in kind
                ]
            elif value is not None or not kind.endswith("?"):
                self._refuse(name, value, "a list of tensors")
        return tensors

    def _tensor(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            if not hasattr(value, "__torch_function__"):  # such as a proxy of torch.fx
                self._refuse(name, value, "a torch.Tensor")
        elif value.layout is not torch.strided or value.is_nested:
            fault = "is nested" if value.is_nested else f"has the layout {value.layout}"
            raise ArgumentError(f"{name} {fault}, but {self.name} needs a dense tensor")
        return value

    def _refuse(self, name: str, value: Any, needed: str) -> None:
        raise ArgumentError(f"{name} is a {type(value).__name__}, but {self.name} needs {needed}")

    def outputs_in(self, result: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
        """The declaration's result, as a tuple of outputs that the kernel may write."""
        if result is None and not self.outputs:
            return ()
        outputs = result if isinstance(result, tuple) else (result,)
        if isinstance(result, tuple) != self.returns_tuple or len(outputs) != len(self.outputs):
            raise ArgumentError(
                f"{self.name} returned {len(outputs)} output(s), which is not what its annotation "
                f"says: {self.schema}"
            )
        if dispatcher.any_is_alias(outputs, tensors):
            raise ArgumentError(
                f"{self.name} must return new tensors, but one shares memory with an input or "
                "with another output"
            )
        return outputs

    def mutated_in(self, inputs: typing.Sequence[Any]) -> list[Any]:
        return [inputs[self.inputs.index(name)] for name in self.mutated]

    def _checked_mutated(self, mutates_args: Iterable[str]) -> tuple[str, ...]:
        tensors = [name for name, kind in self._types.items() if kind.startswith("Tensor")]
        if isinstance(mutates_args, str) or not isinstance(mutates_args, Iterable):
            raise ArgumentError(
                f"mutates_args is {mutates_args!r}, but must be a list of names among {tensors}"
            )
        names = list(mutates_args)
        if unknown := [name for name in names if name not in tensors]:
            raise ArgumentError(
                f"mutates_args has {unknown[0]!r}, but the tensor inputs of {self.name} are "
                f"{tensors}"
            )
        return tuple(name for name in tensors if name in names)

    def _schema_argument(self, name: str) -> str:
        kind = self._types[name]
        if name in self.mutated:
            kind = kind.replace("Tensor", f"Tensor(a{self.inputs.index(name)}!)")
        return f"{kind} {name}"

    def _schema_type(self, name: str, hint: Any) -> str:
        def prototype(value: Any) -> None: ...

        prototype.__annotations__ = {"value": hint, "return": None}
        try:
            schema = torch.library.infer_schema(prototype, mutates_args=())
        except ValueError:
            raise ArgumentError(
                f"{name} of {self.name} is annotated {hint}, but must be a torch.Tensor, int, "
                "float or bool, a list of one of them, a str or a torch.dtype; each may be optional"
            ) from None
        return schema.removeprefix("(").removesuffix(" value) -> ()")

    def _output_schema(self, results: typing.Sequence[Any]) -> str:
        types = []
        for hint in results:
            if typing.get_origin(hint) is list and typing.get_args(hint) == (Tensor,):
                types.append("Tensor[]")
            elif hint in (Tensor, Tensor | None):
                types.append("Tensor")  # to the dispatcher, None is an undefined tensor
            else:
                raise ArgumentError(
                    f"{self.name} returns {hint}, but an output must be a torch.Tensor, an "
                    "optional one or a list of them; return two or more as a tuple, or nothing if "
                    "mutates_args names the inputs that the kernel writes"
                )
        return f"({', '.join(types)})"

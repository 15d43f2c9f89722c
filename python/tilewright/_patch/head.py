"""Finds a model's head, and makes it give lazy logits."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from tilewright._patch.lazy import Lazy
from tilewright._patch.logits import lazy_linear
from tilewright._patch.overrides import Override, has_method, has_own_forward, override_of
from tilewright._patch.source import is_eager
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dynamo, modules
from tilewright._torch_private.modules import Module
from tilewright.ops._output_layer import ordinary_parameters

#: While a model that was given labels runs: each layer that gave lazy logits, and those logits.
_with_labels: ContextVar[list[tuple["LastLayer", Lazy]] | None] = ContextVar("calls", default=None)


class LastLayer(Override):
    """A layer that gives lazy logits in training, and in an evaluation with labels."""

    #: The function for which the model's latest call with labels computed them.
    needed_by: str | None = None

    def lazily(self, module: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        raise NotImplementedError

    def static_obstacle(self, module: Any) -> str | None:
        raise NotImplementedError

    def obstacle(self, module: Any) -> str | None:
        needed = self.needed_by and f"the model needs the logits themselves, for {self.needed_by}"
        return self.static_obstacle(module) or needed

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Lazy logits cannot be traced, so the head and the loss run between two graphs.
        if torch.compiler.is_dynamo_compiling() and not (
            torch.is_grad_enabled() and dynamo.may_break_graph()
        ):
            return self.stock(module, *args, **kwargs)
        return self._forward(module, *args, **kwargs)

    @dynamo.untraced
    def _forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        calls, logits = _with_labels.get(), None
        if (torch.is_grad_enabled() or calls is not None) and not self.static_obstacle(module):
            logits = self.lazily(module, *args, **kwargs)
        if isinstance(logits, Lazy) and calls is not None:
            calls.append((self, logits))
        elif isinstance(logits, Lazy) and not logits.requires_grad:  # as of a frozen teacher
            logits = None
        return self.stock(module, *args, **kwargs) if logits is None else logits


class Head(LastLayer):
    description = "head, fused with its cross-entropy"

    def static_obstacle(self, module: Module) -> str | None:
        return linear_obstacle(module)

    def lazily(self, module: Module, /, input: Tensor) -> Tensor | None:
        parameters = ordinary_parameters(module)
        return lazy_linear(input, *parameters) if parameters and is_eager(input) else None


def linear_obstacle(layer: Module) -> str | None:
    """Why `layer` is more than a linear map. It runs no parametrization."""
    if type(layer).forward is not modules.LINEAR_FORWARD:
        return f"it is a {type(layer).__module__}.{type(layer).__name__}, and no plain linear layer"
    if modules.has_foreign_hooks(layer):
        return "it has hooks, which get the logits themselves"
    if not all(map(modules.is_ordinary, layer.parameters())):
        return "its weights are quantised, sharded or otherwise special"
    return None


class Model(Override):
    """Tells the last layer of the labels, and finds a head that has been replaced or wrapped."""

    description = ""

    def forward(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(module, *args, **kwargs)
        if head := declared_head(module):
            patch_head(head)
        if kwargs.get("labels") is None:
            return self.stock(module, *args, **kwargs)
        calls: list[tuple[LastLayer, Lazy]] = []
        token = _with_labels.set(calls)
        try:
            return self.stock(module, *args, **kwargs)
        finally:
            _with_labels.reset(token)
            for layer, logits in calls:
                layer.needed_by = logits.source.needed_by


def declared_head(module: Module) -> Module | None:
    """By the convention of transformers."""
    if not hasattr(type(module), "get_output_embeddings"):
        return None
    try:
        head = module.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, Module) else None


def find_heads(model: Module) -> Iterator[tuple[Module | None, Module]]:
    """Each head, after the outermost module that declares it, if any does."""
    owners = {head: owner for owner in [*model.modules()][::-1] if (head := declared_head(owner))}
    yield from ((owner, head) for head, owner in owners.items())
    linears = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    if owners or not linears:
        return
    # Otherwise it has as many outputs as the vocabulary, or it is last and widens its input.
    tables = [each for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    vocabulary = max((table.num_embeddings for table in tables), default=None)
    heads = [each for each in linears if each.out_features == vocabulary]
    if heads or linears[-1].out_features > linears[-1].in_features:
        yield None, (heads or linears)[-1]


def patch_head(head: Module) -> str | None:
    """Returns the reason, if it is left alone. A wrapper may choose among copies of the head."""
    layers = [each for each in head.modules() if isinstance(each, torch.nn.Linear)]
    inner = {id(parameter) for layer in layers for parameter in layer.parameters()}
    shapes = {(layer.in_features, layer.out_features) for layer in layers}
    if len(shapes) != 1 or not inner >= set(map(id, head.parameters())):
        return linear_obstacle(head) or "it has layers of its own"
    reason = None
    for layer in layers:
        if type(layer).forward is not modules.LINEAR_FORWARD:
            reason = linear_obstacle(layer)
        elif not override_of(layer):
            if has_own_forward(layer):
                Head(layer)
            else:
                reason = "its forward has been replaced"
    return reason


def follow(model: Module, **attributes: Any) -> bool:
    """Whether the calls of `model` are seen from now on."""
    if not override_of(model) and has_method(model):
        Model(model, **attributes)
    return isinstance(override_of(model), Model)

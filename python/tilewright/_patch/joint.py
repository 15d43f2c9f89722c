"""A transducer's joint network, fused with the RNN-T or TDT loss of transformers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tilewright import ops
from tilewright._patch import steps, trials
from tilewright._patch.head import LastLayer, follow, linear_obstacle
from tilewright._patch.lazy import Form, Lazy, defer
from tilewright._patch.logits import output_layout
from tilewright._patch.overrides import has_own_forward, override_of
from tilewright._patch.source import Source, is_eager
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dynamo, modules
from tilewright._torch_private.modules import Module
from tilewright.ops._output_layer import ordinary_parameters

Loss = Callable[..., Tensor]

_ACTIVATIONS = ("relu", "tanh", "sigmoid")
_BATCH = ("labels", "logit_lengths", "label_lengths")

# By the names that transformers gives them, from the costs and the labels' counts.
_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "none": lambda costs, _: costs,
    "sum": lambda costs, _: costs.sum(),
    "mean_batch": lambda costs, _: costs.mean(),
    "mean": lambda costs, counts: (costs / counts).mean(),
    "mean_volume": lambda costs, counts: costs.sum() / counts.sum(),
}


def _logits(activation: str, encoder: Tensor, predictor: Tensor, *layer: Tensor) -> Tensor:
    return torch.nn.functional.linear(getattr(torch, activation)(encoder + predictor), *layer)


@dataclass(frozen=True)
class JointLogits(Form):
    """The part of the (B, T, U + 1, classes) logits that `ranges` select."""

    activation: str
    ranges: tuple[range, ...]

    def after(self, step: steps.Step) -> JointLogits | None:
        match step:
            case steps.Copy():
                return self
            case steps.Reshape(before, after) if before == after:
                return self
            case steps.Index((slice() as b, slice() as t, slice() as u, slice() as v)):
                ranges = (old[new] for old, new in zip(self.ranges, (b, t, u, v), strict=True))
                return replace(self, ranges=tuple(ranges))
        return None


class Joint(LastLayer):
    description = "joint network, fused with its transducer loss"

    def __init__(self, module: Module, head: str, activation: str) -> None:
        super().__init__(module)
        self._head, self._activation = head, activation
        self._settings = trials.Settings(module)

    def static_obstacle(self, module: Module) -> str | None:
        if reason := linear_obstacle(getattr(module, self._head)):
            return f"of its layer {self._head}, {reason}"
        if any(modules.has_foreign_hooks(x) or not has_own_forward(x) for x in module.modules()):
            return "it has hooks, or a forward that has been replaced"
        return None if self._settings.hold_for(module) else "its attributes have changed"

    def lazily(self, module: Module, /, *args: Any, **kwargs: Any) -> Tensor | None:
        states = [*args, *kwargs.values()]
        parameters = ordinary_parameters(getattr(module, self._head))
        layer = [x for x in parameters or () if x is not None]
        if not layer or not is_eager(*states, *layer) or [x.ndim for x in states] != [4, 4]:
            return None
        encoder, predictor = sorted(states, key=lambda x: x.shape[2])
        (samples, frames, *_), columns, (classes, width) = (
            encoder.shape,
            predictor.shape[2],
            layer[0].shape,
        )
        if (encoder.shape[2:], predictor.shape) != ((1, width), (samples, 1, columns, width)):
            return None
        function = functools.partial(_logits, self._activation)
        source = Source("its logits", function, encoder, predictor, *layer)
        layout = output_layout(source, samples, frames, columns, classes)
        if layout is None:
            return None
        form = JointLogits(self._activation, tuple(map(range, layout.shape)))
        return defer(source, form, layout, source.follow_weights(2))


def _fused(call: dict[str, Any]) -> Tensor | None:
    """The loss for the arguments of transformers' function, if they are a joint's lazy logits."""
    parts = (
        [call["logits"]] if "logits" in call else [call["token_logits"], call["duration_logits"]]
    )
    forms = [x.form for x in parts if isinstance(x, Lazy) and x.is_pending()]
    if len(forms) < len(parts) or not isinstance(form := forms[0], JointLogits):
        return None
    source, durations = parts[0].source, call.get("durations")
    encoder, predictor, weight, *bias = source.tensors()
    *cells, tokens = form.ranges
    rest = range(len(tokens), len(weight))
    if (
        tokens != range(len(tokens))
        or len(rest) != len(durations or ())
        or any(x.source is not source or x.form.ranges != (*cells, rest) for x in parts[1:])
        or call["reduction"] not in _REDUCTIONS
    ):
        return None
    b, t, u = (slice(each.start, each.stop, each.step) for each in cells)
    with torch.set_grad_enabled(torch.is_grad_enabled() and source.modes.has_grad):
        costs = ops.joint_rnnt_loss(
            encoder[b, t, 0],
            predictor[b, 0, u],
            weight,
            bias[0] if bias else None,
            *(call[name].long() for name in _BATCH),
            activation=form.activation,
            blank=call["blank_token_id"],
            durations=durations,
            sigma=call.get("sigma", 0.0),
            reduction="none",
        )
    source.is_fused = True
    return _REDUCTIONS[call["reduction"]](costs.float(), call["label_lengths"].to(costs.device))


def _arguments(loss: Loss, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(loss).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _fusing(stock: Loss) -> Loss:
    @dynamo.untraced
    def lazily(*args: Any, **kwargs: Any) -> Tensor:
        loss = _fused(_arguments(stock, *args, **kwargs))
        return stock(*args, **kwargs) if loss is None else loss

    @functools.wraps(stock)
    def loss_function(*args: Any, **kwargs: Any) -> Tensor:
        is_lazy = any(isinstance(x, Lazy) for x in (*args, *kwargs.values()))
        return (lazily if is_lazy else stock)(*args, **kwargs)

    return loss_function


def _check_loss(stock: Loss) -> None:
    names = inspect.signature(stock).parameters
    logits = torch.randn(2, 3, 3, 7, dtype=torch.float32, requires_grad=True)
    batch = torch.tensor([[1, 2], [2, 1]]), torch.tensor([3, 2]), torch.tensor([2, 1])
    call: dict[str, Any] = dict(zip(_BATCH, batch, strict=True), blank_token_id=3)
    if "durations" in names:
        call |= {"token_logits": logits[..., :4], "duration_logits": logits[..., 4:]}
        call |= {"durations": [0, 1, 2], "sigma": 0.1}
        costs = ops.tdt_loss_reference(
            logits, *batch, [0, 1, 2], blank=3, sigma=0.1, reduction="none"
        )
    else:
        call |= {"logits": logits}
        costs = ops.rnnt_loss_reference(logits, *batch, blank=3, reduction="none")
    for name, reduce in _REDUCTIONS.items():
        try:
            found = stock(**call, reduction=name)
        except Exception as error:
            raise trials.Mismatch(f"a trial of its loss raised {type(error).__name__}") from error
        if not trials.agree(found, reduce(costs, batch[2]), [logits], 1e-4):
            raise trials.Mismatch("its loss differs from Tilewright's")


def _activation_of(joint: Module, head: str) -> str:
    trials.check_own_forward(joint)
    layer = torch.nn.Linear(32, 32, dtype=torch.float32)
    torch.nn.init.eye_(layer.weight)
    a, b = trials.sample(2, 3, 1, 32), trials.sample(2, 1, 4, 32)
    found = [trials.call(joint, {head: layer}, training, a, b) for training in (False, True)]
    for name in _ACTIVATIONS:
        expected = _logits(name, a, b, layer.weight, layer.bias)
        if all(trials.agree(each, expected, [a, b, layer.bias]) for each in found):
            return name
    raise trials.Mismatch(f"it is not a linear layer on the {', '.join(_ACTIVATIONS)} of a sum")


def find_joint(model: Module) -> tuple[Module, str] | None:
    """If `model` has a transducer's loss: its child of two inputs, and that child's only layer."""
    for child in model.children() if hasattr(type(model), "loss_function") else ():
        layers = [name for name, each in child.named_children() if [*each.parameters()]]
        is_single = len(layers) == 1 and hasattr(getattr(child, layers[0]), "out_features")
        if is_single and len(inspect.signature(child.forward).parameters) == 2:
            loss: Any = model.loss_function
            is_stock = str(getattr(loss, "__module__", "")).startswith("transformers.")
            if is_stock and inspect.signature(loss).parameters.keys() >= set(_BATCH):
                return child, layers[0]
    return None


def patch_joint(model: Module, joint: Module, head: str) -> None:
    if override_of(joint):
        return
    stock: Any = model.loss_function
    with trials.isolated():
        _check_loss(stock)
        activation = _activation_of(joint, head)
    if not follow(model, _loss_function=_fusing(stock)):
        raise trials.Mismatch("the model's forward has been replaced")
    Joint(joint, head, activation)

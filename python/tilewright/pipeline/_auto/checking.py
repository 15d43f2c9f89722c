"""Compares the stages with the whole model, on the sample."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from tilewright._errors import ArgumentError
from tilewright.pipeline._auto.chain import ForwardPass, Message
from tilewright.pipeline._auto.model_stage import ModelStage
from tilewright.pipeline._auto.placeholders import tensors_in
from tilewright.pipeline._auto.split_model import SplitModel
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.containers import flatten
from tilewright.pipeline._runner.loss_weighting import LossWeighting
from tilewright.pipeline._runner.microbatches import Microbatches
from tilewright.pipeline._runner.stage import StageModule

_BUCKETS = 1021  # a prime, so that no pattern of rows or columns cancels
_ROUNDINGS = 4
_MIN_TOLERANCE = 1e-5
# A gradient this far below the largest may be no more than rounding error.
_NEGLIGIBLE = 1e-2
_CURES = (
    "Layers must pass on what later ones need by returning it, and a checkpoint may enclose only "
    "one layer, with use_reentrant=False"
)


def check_stages(
    split: SplitModel, starts: list[int], recomputed: Sequence[int], training: bool | None
) -> None:
    """Refuses stages whose outputs or gradients, for one microbatch, are not the whole model's."""
    # The whole model recomputes too, or it might not fit, so that has a check of its own.
    with _checking_recomputation(split, recomputed):
        whole = _run(split, [0], recomputed, training)
    where = " and ".join(split.names[start] for start in starts[1:])
    try:
        with _checking_recomputation(split, recomputed):
            cut = _run(split, starts, recomputed, training)
    except Exception as error:
        raise ArgumentError(
            f"the model fails when it is cut before {where}: {type(error).__name__}: {error}. "
            f"{_CURES}"
        ) from error
    if difference := _difference(whole, cut, _tolerance(split)):
        raise ArgumentError(
            f"cut before {where}, the model does not compute the same as it does whole: "
            f"{difference}. {_CURES}"
        )


def check_microbatches(
    split: SplitModel,
    pair: Batch,
    sizes: list[int],
    reduction: str,
    count: Callable[[Any], SupportsFloat] | None,
) -> None:
    """Refuses a model whose loss for two microbatches does not follow from their own losses."""
    whole = StageModule(0, ModelStage(split, 0, len(split.names)), split.loss)
    norms = [m for m in split.model.modules() if m.training and hasattr(m, "running_mean")]
    is_random = bool(split.flow.generators[split.model.training])
    if is_random and split.flow.generators.get(False, True):
        return

    def loss(sizes: list[int]) -> float:
        with split.trial(False if is_random else None), torch.no_grad():
            for each in norms:
                each.train()
            parts = Microbatches(pair.copy(), sizes)
            counts = [float(count(part.target)) for part in parts.parts] if count else None
            weighting = LossWeighting(
                whole, parts, counts=counts, reduction=reduction, replicas=None
            )
            for index in range(len(sizes)):
                weighting.loss(index, ())
                weighting.fraction(index)
            return weighting.total()

    together, apart = loss([sum(sizes)]), loss(sizes)
    if abs(together - apart) > _tolerance(split) * max(abs(together), 1):
        paths = {module: path for path, module in split.model.named_modules()}
        cause = "the model or its loss mixes rows, or changes with each call"
        if norms:
            cause = f"{paths[norms[0]]} normalises over the rows, as it would not in eval()"
        raise ArgumentError(
            f"the whole model's loss is {together:.7g} on two microbatches of the sample together, "
            f"but {apart:.7g} on the two apart: {cause}. To train on each microbatch's own loss "
            "anyway, give check_loss=False"
        )


@contextlib.contextmanager
def _checking_recomputation(split: SplitModel, recomputed: Sequence[int]) -> Iterator[None]:
    """Refuses a layer whose second run, in the block's backward pass, has another result."""
    norms: dict[nn.Module, list[float]] = {split.flow.layers[at]: [] for at in recomputed}

    def record(layer: nn.Module, _: Any, output: Any) -> None:
        with torch.no_grad():
            norms[layer].append(sum(map(_norm, tensors_in(output))))

    with contextlib.ExitStack() as stack:
        stack.enter_context(set_checkpoint_early_stop(False))
        for layer in norms:
            stack.enter_context(layer.register_forward_hook(record))
        yield
    for layer, found in norms.items():
        calls = split.flow.layers.count(layer)
        for again in found[calls:]:
            if not any(math.isclose(again, n, rel_tol=_tolerance(split)) for n in found[:calls]):
                raise ArgumentError(
                    f"{split.names[split.flow.layers.index(layer)]} gives another result when it "
                    "is recomputed, which the memory cap calls for; make it depend only on its "
                    "arguments, or raise the cap"
                )


def _tolerance(split: SplitModel) -> float:
    types = {each.dtype for each in split.model.parameters() if each.is_floating_point()}
    if torch.is_autocast_enabled(split.device.type):
        types.add(torch.get_autocast_dtype(split.device.type))
    return max([_MIN_TOLERANCE, *(_ROUNDINGS * torch.finfo(each).eps for each in types)])


def _run(
    split: SplitModel, starts: list[int], recomputed: Sequence[int], training: bool | None
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The outputs with the loss, and a digest of each gradient."""
    passes, message, batch = [], Message(), split.sample.copy()
    with split.trial(training), _digesting_gradients(split.model) as digests:
        for start, end in split.ranges(starts):
            passes.append(ForwardPass(ModelStage(split, start, end, recomputed), message, batch))
            message = passes[-1].sent
        output, loss = passes[-1].results
        gradients = passes[-1].graph.unit_gradients()
        while passes:
            gradients = passes.pop().graph.backward(gradients)
    leaves = flatten("the output", output)[0]
    outputs = {name: value.detach() for name, value, _ in leaves if isinstance(value, Tensor)}
    return {"the loss": loss.detach()} | outputs, digests


@contextlib.contextmanager
def _digesting_gradients(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Keeps sums of each gradient in its place, so that a rank never has all the gradients."""
    digests: dict[str, Tensor] = {}
    names: dict[Tensor, str] = {
        weight: name for name, weight in model.named_parameters() if weight.requires_grad
    }

    def digest(weight: Tensor) -> None:
        if weight.grad is not None:
            flat, weight.grad = weight.grad.to_dense().flatten(), None
            whole = len(flat) - len(flat) % _BUCKETS
            wide = torch.promote_types(flat.dtype, torch.float32)
            sums = flat[:whole].view(-1, _BUCKETS).sum(0, dtype=wide)
            sums[: len(flat) - whole] += flat[whole:]
            name = f"the gradient of {names[weight]}"
            digests[name] = digests.get(name, 0) + sums

    with contextlib.ExitStack() as stack:
        for weight in names:
            stack.enter_context(weight.register_post_accumulate_grad_hook(digest))  # type: ignore[no-untyped-call]
        yield digests


def _difference(
    whole: Sequence[dict[str, Tensor]], cut: Sequence[dict[str, Tensor]], tolerance: float
) -> str | None:
    (outputs, gradients), found = whole, cut[0] | cut[1]
    floor = _NEGLIGIBLE * max(map(_norm, gradients.values()), default=0)
    for name, expected in (outputs | gradients).items():
        if name not in found or found[name].shape != expected.shape:
            return f"{name} is missing, or has another shape"
        if not torch.equal(found[name].isfinite(), expected.isfinite()):
            return f"{name} is finite in only one of them"
        scale = _norm(expected) + (floor if name in gradients else 0)
        if (error := _norm(_wide(found[name]) - _wide(expected))) > tolerance * scale:
            return f"{name} differs by {error / scale if scale else math.inf:.3%}"
    return None


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _norm(tensor: Tensor) -> float:
    """Of the finite elements."""
    return float(torch.linalg.vector_norm(_wide(tensor).nan_to_num(0, 0, 0)))

"""Checks that the loss of a batch is the weighted sum of the losses of its microbatches.

The Runner assumes this, but it is false for the root of a mean, a contrastive loss, or a sum that
is taken for a mean. The check runs the loss again on copies of two microbatches' outputs, apart and
concatenated, and compares the values and the gradients. It refuses only if it measures a
difference, so a loss that cannot safely be run again, or that fails on the concatenation, passes.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._errors import ArgumentError
from tilewright.pipeline._runner.captures import tensors_if_pure
from tilewright.pipeline._runner.containers import flatten
from tilewright.pipeline._runner.stage import Loss, one_number
from tilewright.pipeline._runner.state import restoring_state

# For one microbatch: its output and target, the loss's own tensors, and what the loss saves.
_MAX_BYTES = 16 * 2**20
_MIN_TOLERANCE = 1e-3  # float32 products may be computed in TF32


class _Inconclusive(Exception):
    """The check cannot be made on this loss or this batch."""


class LossCheck:
    """The check for one step. `target` is the whole batch's, and `sizes` are the microbatches'."""

    def __init__(self, loss: Loss, target: Any, sizes: Sequence[int], device: torch.device) -> None:
        self._loss, self._sizes, self._device = loss, sizes, device
        self._target_has_rows = [leaf.rows == sum(sizes) for leaf in flatten("", target)[0]]
        self._samples: dict[int, list[Any]] = {}  # by microbatch, the leaves of output and target
        self._dtypes: set[torch.dtype] = set()  # those that the loss was seen to compute in

    def sample(self, microbatch: int, output: Any, target: Any) -> None:
        """Copies the first two microbatches. Call it before the loss, which may edit them."""
        if len(self._samples) < 2:
            leaves, build = flatten("", (output, target))
            values = [leaf.value for leaf in leaves]
            is_plain = all(isinstance(each, Tensor | int | float | str | None) for each in values)
            if is_plain and _bytes(values) <= _MAX_BYTES:
                self._samples[microbatch], self._build = _copies(values), build

    def run(self, fractions: Sequence[float], reduction: str) -> None:
        """`fractions` are the weights that the Runner gave to the microbatches' losses."""
        weights = [fractions[microbatch] for microbatch in self._samples]
        if len(weights) < 2 or not all(weights):
            return
        if reduction == "mean":
            weights = [each / sum(weights) for each in weights]
        difference = None
        with contextlib.suppress(Exception):
            difference = self._difference(weights)
        if difference:
            raise ArgumentError(
                f"the loss of two microbatches together is not the {reduction} of their losses: "
                f"{difference}. If it divides a sum by a fixed number, give "
                'reduction="sum". If it is a function of a mean, such as its root, return the mean '
                "itself. To train on the loss of each microbatch anyway, as a contrastive loss "
                "must, give check_loss=False"
            )

    def _difference(self, weights: Sequence[float]) -> str | None:
        first, second = self._samples.values()
        outputs = len(first) - len(self._target_has_rows)
        rows = self._sizes[next(iter(self._samples))]
        has_rows = [isinstance(e, Tensor) and e.shape[:1] == (rows,) for e in first[:outputs]]
        inputs = [i for i in range(outputs) if has_rows[i] and first[i].is_floating_point()]
        if not inputs or any(
            _may_be_misread(first[i], second[i]) for i in range(outputs) if has_rows[i]
        ):
            raise _Inconclusive
        joined = list(map(_concatenated, first, second, has_rows + self._target_has_rows))

        loss_a, gradients_a = self._evaluate(first, inputs, weights[0], _MAX_BYTES)
        loss_b, gradients_b = self._evaluate(second, inputs, weights[1], _MAX_BYTES)
        loss, gradients = self._evaluate(joined, inputs, 1.0, 2 * _MAX_BYTES)
        formats = [torch.finfo(each) for each in self._dtypes if each.is_floating_point]
        tolerance = max(_MIN_TOLERANCE, 4 * max(each.eps for each in formats))
        underflow = max(each.tiny for each in formats)

        # At the loss's minimum a gradient is only rounding error, which another weight changes.
        _, thirds = self._evaluate(joined, inputs, 1 / 3, 2 * _MAX_BYTES)
        noises = [_l1(whole - 3 * third) for whole, third in zip(gradients, thirds, strict=True)]
        if sum(noises) >= tolerance * sum(map(_l1, gradients)):
            raise _Inconclusive

        # The terms of a loss may cancel, so its gradient also sets the scale of its rounding.
        scale = abs(loss_a) + abs(loss_b)
        for i, whole in enumerate(gradients):
            error, norm = _l1(whole - torch.cat([gradients_a[i], gradients_b[i]])), _l1(whole)
            if error > tolerance * norm + 4 * noises[i] + underflow * whole.numel():
                return f"the gradients differ by {error / max(norm, error):.1%}"
            scale += norm + _l1(whole * joined[inputs[i]])
        if abs(loss - loss_a - loss_b) > tolerance * scale:
            return f"it is {loss:.6g}, not {loss_a + loss_b:.6g}"
        return None

    def _evaluate(
        self, values: list[Any], inputs: list[int], weight: float, max_bytes: int
    ) -> tuple[float, Sequence[Tensor]]:
        """The loss of `values` times `weight`, and its gradients for the indices in `inputs`."""
        state = tensors_if_pure(self._loss)
        if state is None or (used := _bytes([*state, *values])) > max_bytes:
            raise _Inconclusive

        def count(saved: Tensor) -> Tensor:
            nonlocal used
            used += saved.nbytes
            self._dtypes.add(saved.dtype)
            if used > max_bytes:
                raise _Inconclusive
            return saved.detach()

        with restoring_state(state, self._device), torch.enable_grad():
            arguments, random_state = _copies(values), self._random_state()
            leaves = [values[index].detach().requires_grad_() for index in inputs]
            for index, leaf in zip(inputs, leaves, strict=True):
                arguments[index] = leaf.clone()
            with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
                loss = one_number(self._loss(*self._build(iter(arguments))))
            # A loss that draws random numbers draws other ones for the concatenation.
            if not torch.equal(random_state, self._random_state()):
                raise _Inconclusive
            self._dtypes |= {each.dtype for each in (loss, *leaves)}
            gradients = torch.autograd.grad(loss * weight, leaves, materialize_grads=True)
        return loss.item() * weight, gradients

    def _random_state(self) -> Tensor:
        on_gpu = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_gpu])


def _may_be_misread(first: Tensor, second: Tensor) -> bool:
    """Whether an output that seems to have the rows may mean something else once concatenated."""
    if not first.is_floating_point():
        return first.dtype != torch.bool  # indices into the microbatch
    return first.numel() == 1 or torch.equal(first, second)  # a mean, or a table


def _concatenated(first: Any, second: Any, has_rows: bool) -> Any:
    if has_rows:
        return torch.cat([first, second])
    if torch.equal(first, second) if isinstance(first, Tensor) else first == second:
        return first
    raise _Inconclusive  # such as a loss that the last stage has already reduced


def _copies(values: Sequence[Any]) -> list[Any]:
    return [each.detach().clone() if isinstance(each, Tensor) else each for each in values]


def _bytes(values: Sequence[Any]) -> int:
    return sum(each.numel() * each.element_size() for each in values if isinstance(each, Tensor))


def _l1(tensor: Tensor) -> float:
    return tensor.float().abs().sum().item()

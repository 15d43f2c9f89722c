"""An unsplit model, with what is known of how it can be cut."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tilewright._errors import ArgumentError, Error
from tilewright.pipeline._auto.dataflow import Dataflow, trace
from tilewright.pipeline._auto.layers import named_slots, tensor_in
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.stage import Loss, one_number
from tilewright.pipeline._runner.state import restoring_state

LABELS = "labels"


def own_loss(output: Any, target: Any) -> Tensor:
    """The loss that a model computes from its labels: its whole output, or part of it."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        is_sequence = isinstance(output, tuple | list) and not hasattr(output, "loss")
        loss = output[0] if is_sequence else getattr(output, "loss", output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ArgumentError(
            f"given {LABELS}=target, the model returns no loss; give loss=, a function of the "
            "model's output and the target"
        )
    return loss


class SplitModel:
    """`sample` is one microbatch. Without a `loss`, the model is given the target as its labels."""

    def __init__(
        self, model: nn.Module, loss: Loss | None, sample: Batch, device: torch.device
    ) -> None:
        self.model, self.sample, self.device = model, sample, device
        self.takes_labels, self.loss = loss is None, loss or own_loss
        self.defaults = _default_keywords(model)
        self.slots = named_slots(model)
        originals: dict[int, str] = {}
        #: For each name of a parameter or buffer, the first name of the same tensor.
        self.canonical = {
            name: originals.setdefault(id(tensor_in(slot)), name)
            for name, slot in self.slots.items()
        }
        self.flow = self._trace_all_modes()
        paths = {module: path for path, module in model.named_modules()}
        self.names = [paths[layer] for layer in self.flow.layers]

        inner = {id(each) for layer in self.flow.layers for each in layer.buffers()}
        #: Every stage runs the code between the layers, so every stage has its buffers.
        self.shared = {name for name, each in model.named_buffers() if id(each) not in inner}
        self.shared = {self.canonical[name] for name in self.shared}
        self.flow.edited -= self.shared
        # What the sample does not use must still be saved by some rank.
        unused = set(self.canonical.values()) - self.flow.weights(0, len(self.names))
        for uses in self.flow.uses[-1:]:
            uses |= unused

    def weights(self, start: int, end: int) -> set[str]:
        """The parameters and buffers of a stage, by their canonical names."""
        return self.flow.weights(start, end) | self.shared

    def cuts(self, ranks: int, most: int) -> list[int]:
        """The positions at which a stage can begin: at least `ranks` and at most `most`."""
        layers, barriers = self.flow.layers, self.flow.barriers(self.names)
        # An optimiser needs a parameter, so a layer without any stays with its neighbour.
        weighted = [at for at, layer in enumerate(layers) if any(True for _ in layer.parameters())]
        starts = [0, *(at for at in weighted[1:] if at not in barriers)] if layers else []
        if len(starts) < ranks:
            reasons = [barriers[at] for at in weighted[1:] if at in barriers]
            why = f"it calls {len(weighted)} layers with parameters"
            raise ArgumentError(
                f"the model can be cut into {len(starts)} stages, too few for {ranks} ranks: "
                f"{reasons[0] if reasons else why}"
            )
        count = min(len(starts), most)
        return [starts[index * len(starts) // count] for index in range(count)]

    def ranges(self, starts: list[int]) -> list[tuple[int, int]]:
        return list(itertools.pairwise([*starts, len(self.names)]))

    @contextlib.contextmanager
    def trial(self, training: bool | None = None) -> Iterator[None]:
        """Undoes what runs in the block do to all but the values of parameters."""
        with restoring_state([self.model, self.loss], self.device, parameters=False):
            if training is not None:
                self.model.train(training)
            yield

    def _trace(self, training: bool | None) -> Dataflow:
        def forward(batch: Batch) -> Any:
            labels = {LABELS: batch.target} if self.takes_labels else {}
            return self.model(*batch.inputs, **self.defaults | batch.keywords | labels)

        def loss(output: Any, target: Any) -> Tensor:
            return one_number(self.loss(output, target))

        is_compiled = "torch._dynamo" in sys.modules
        eager = (
            torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext()
        )
        with self.trial(training), eager:
            return trace(self.model, self.sample.copy(), forward, loss, self.device)

    def _trace_all_modes(self) -> Dataflow:
        """The caller may switch between `train` and `eval` later."""
        try:
            flow = self._trace(None)
        except Error:
            raise
        except Exception as error:
            raise ArgumentError(
                f"the whole model fails on a microbatch of the sample: "
                f"{type(error).__name__}: {error}"
            ) from error
        #: The modes in which the model runs the same layers. None is the one that it is in.
        self.modes: list[bool | None] = [None]
        for training in (True, False):
            if any(each.training != training for each in self.model.modules()):
                with contextlib.suppress(Exception):  # a step in that mode will report it
                    other = self._trace(training)
                    if other.layers == flow.layers:
                        flow.merge(other)
                        self.modes.append(training)
        return flow


def _default_keywords(model: nn.Module) -> dict[str, Any]:
    """A cache of keys and values has no use in training, and transformers' models make one."""
    parameters = inspect.signature(model.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    has_cache = hasattr(getattr(model, "config", None), "use_cache")
    return {"use_cache": False} if "use_cache" in parameters or (takes_any and has_cache) else {}

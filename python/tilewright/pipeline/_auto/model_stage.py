"""A stage that runs the model's own forward, and only some of its layers.

A call of an earlier layer returns at once, with what the stage before has sent of its output and
placeholders for the rest. The first call of a later layer ends the pass. The code between the
layers, which makes masks and positions, thus runs in every stage that comes to it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tilewright._errors import ArgumentError
from tilewright._torch_private.module_calls import intercepted
from tilewright._torch_private.modules import substituted
from tilewright._torch_private.version_counters import edit_count
from tilewright.pipeline._auto import randomness
from tilewright.pipeline._auto.dataflow import INPUTS, Output
from tilewright.pipeline._auto.layers import tensor_in
from tilewright.pipeline._auto.placeholders import Placeholder, require_present
from tilewright.pipeline._auto.split_model import LABELS, SplitModel
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.containers import flatten
from tilewright.pipeline._runner.means import untraced
from tilewright.pipeline._runner.stage import ModelPart
from tilewright.pipeline._runner.stage_graph import Constant


@dataclasses.dataclass(frozen=True)
class _Shape:
    """Takes a tensor's place in the outline of a layer's output."""

    size: tuple[int, ...]
    dtype: torch.dtype


def _outline(value: Any) -> Any:
    leaves, build = flatten("", value)
    values = (leaf.value for leaf in leaves)
    return build(_Shape(tuple(v.shape), v.dtype) if isinstance(v, Tensor) else v for v in values)


class _EndOfStage(Exception):
    """Leaves the model's forward."""


class ModelStage(ModelPart):
    """The layers from `start` up to `end`. Its parameters have the names that the model gives.

    Its own attributes have long names, so that none is that of a member of the model.
    """

    def __init__(
        self, split: SplitModel, start: int, end: int, recomputed: Collection[int] = ()
    ) -> None:
        super().__init__(split.model)
        self.split_model, self.first_layer, self.end_layer = split, start, end
        self.recomputed_layers = set(recomputed)
        self.is_last = end == len(split.names)
        self.received_outputs = split.flow.crossing(start)
        self.sent_outputs = [] if self.is_last else split.flow.crossing(end)
        self.takes_target = split.takes_labels
        self.needs_target = split.takes_labels and min(split.flow.target_readers, default=end) < end
        #: Called as the stage's own work begins and as it ends.
        self.mark_time: Callable[[], None] = lambda: None

        for path, layer in zip(split.names[start:end], split.flow.layers[start:end], strict=True):
            self._attach(path, layer)
        own, inner = split.weights(start, end), set(self.modules())
        self._loose, self._absent = {}, {}
        for name, slot in split.slots.items():
            tensor = tensor_in(slot)
            if split.canonical[name] not in own:
                element = Placeholder.of((), tensor.dtype, split.device, name)
                self._absent[slot] = element.expand(tensor.shape)
            elif slot[0] not in inner and isinstance(tensor, nn.Parameter):
                self._attach(name, tensor)
                self._loose[slot] = name
        # Otherwise the model could read what such an attribute held before the cut.
        self._absent_results = {}
        for name, (shape, dtype) in split.flow.stored.items():
            path, _, attribute = name.rpartition(".")
            if (owner := split.model.get_submodule(path)) not in inner:
                element = Placeholder.of((), dtype, split.device, name)
                self._absent_results[owner, attribute] = element.expand(shape)

    def _attach(self, path: str, member: nn.Module | nn.Parameter) -> None:
        *parents, name = path.split(".")
        holder: nn.Module = self
        for parent in parents:
            if parent not in dict(holder.named_children()):
                holder.add_module(parent, nn.Module())
            holder = dict(holder.named_children())[parent]
        setattr(holder, name, member)

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        """FSDP2 replaces the parameters of this module, which the model does not see by itself."""
        own = dict(self.named_parameters(remove_duplicate=False)) if self._loose else {}
        with substituted({slot: own[name] for slot, name in self._loose.items()}):
            yield

    def holds(self, key: str, value: object) -> bool:
        split = self.split_model
        if key in split.slots:
            return split.slots[key] not in self._absent
        if isinstance(value, Tensor) and value.is_meta:
            return False
        # Extra state goes with its layer, and what is in no layer goes with every stage.
        inside = [at for at, name in enumerate(split.names) if key.startswith(f"{name}.")]
        return not inside or any(self.first_layer <= at < self.end_layer for at in inside)

    def target_keywords(self, batch: Batch) -> dict[str, Any]:
        if not (self.takes_target and batch.has_loss):
            return {}
        if batch.target is not None:
            return {LABELS: batch.target}
        # The model may still ask whether there are labels.
        sample = Batch((), self.split_model.sample.target, {})
        absent = sample.map(lambda t: Placeholder.of(t.shape, t.dtype, t.device, "the target"))
        return {LABELS: absent.target}

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        split = self.split_model
        keywords = split.defaults | keywords
        _check_flags(keywords, split.defaults | split.sample.keywords)
        generators = split.flow.generators.get(split.model.training, ())
        # Every stage draws, so that ranks whose generators agree go on agreeing.
        seed = randomness.draw_seed().to(split.device) if generators else None
        if self.first_layer > 0:
            outlines, seed, *tensors = arguments
            run = _Pass(
                self, outlines.value, dict(zip(self.received_outputs, tensors, strict=True))
            )
            inputs = run.rebuild(INPUTS)
        else:
            run = _Pass(self, (), {})
            inputs = run.keep(INPUTS, arguments)
            self.mark_time()

        number = 0 if seed is None else int(seed)
        stale = {slot: x for slot, x in self._absent_results.items() if slot[1] in vars(slot[0])}
        with (
            self.in_model(),
            substituted(self._absent | stale),
            intercepted(split.flow.layers, run.call_layer),
            randomness.seeded(generators, number, split.device) as run.reseed,
            _without_nested_tensors(),
            contextlib.suppress(_EndOfStage),
        ):
            output = split.model(*inputs, **keywords)
        self.mark_time()
        if self.is_last:
            require_present([leaf.value for leaf in flatten("", output)[0]])
            return output
        return Constant(tuple(run.outlines)), seed, *run.outputs()


class _Pass:
    """One microbatch's way through a stage."""

    def __init__(
        self, stage: ModelStage, outlines: tuple[Any, ...], received: Mapping[Output, Tensor | None]
    ) -> None:
        self._stage, self._split = stage, stage.split_model
        self.outlines = list(outlines)  # of the inputs, and then of each layer's output
        self.reseed: Callable[[int], None] = lambda _: None
        self._kept = {
            source: (tensor, edit_count(tensor))
            for source, tensor in received.items()
            if tensor is not None
        }
        self._position, self._is_in_layer = 0, False

    def call_layer(
        self, layer: nn.Module, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        stage, position, layers = self._stage, self._position, self._split.flow.layers
        if self._is_in_layer:
            return call(*args, **kwargs)
        if position == len(layers) or layer is not layers[position]:
            raise self._other_order(self._split.names[layers.index(layer)])
        if position == stage.end_layer:
            raise _EndOfStage
        if position < stage.first_layer:
            output = self.rebuild(position)
        else:
            if position in stage.recomputed_layers and torch.is_grad_enabled():
                whole = functools.partial(call, **kwargs)
                call, kwargs = functools.partial(checkpoint, whole, use_reentrant=False), {}
            may_take_loss = position + 1 == len(layers) or position in self._split.flow.given_target
            self._is_in_layer = True
            try:
                with contextlib.nullcontext() if may_take_loss else untraced():
                    output = self.keep(position, call(*args, **kwargs))
            finally:
                self._is_in_layer = False
        self._position += 1
        self.reseed(self._position)
        if self._position == stage.first_layer:
            stage.mark_time()
        return output

    def _other_order(self, called: str) -> ArgumentError:
        expected = [*self._split.names, "no more layers"][self._position]
        return ArgumentError(
            f"the model called {called} where it called {expected} on the sample; a pipeline "
            "needs the same layers in the same order for every batch, so turn layer drop off"
        )

    def _name(self, layer: int) -> str:
        return "its input" if layer == INPUTS else f"the output of {self._split.names[layer]}"

    def keep(self, layer: int, output: Any) -> Any:
        """Notes what later stages need of a layer's output."""
        if self._stage.is_last:
            return output
        self.outlines.append(_outline(output))
        if sources := [each for each in self._stage.sent_outputs if each.layer == layer]:
            found, build = flatten("", output)
            leaves = [leaf.value for leaf in found]
            for source in sources:
                if source.leaf < len(leaves) and isinstance(tensor := leaves[source.leaf], Tensor):
                    tensor = tensor.clone() if source in self._split.flow.edited else tensor
                    self._kept[source] = tensor, edit_count(tensor)
                    # The next stage registers the hook too, and its gradient must not meet both.
                    if source in self._split.flow.hooked:
                        leaves[source.leaf] = leaves[source.leaf].clone()
            if not self._split.flow.hooked.isdisjoint(sources):
                return build(iter(leaves))
        return output

    def rebuild(self, layer: int) -> Any:
        """The output of a layer that an earlier stage has run."""

        def value(leaf: Any, source: Output) -> Any:
            if not isinstance(leaf, _Shape):
                return leaf
            if source not in self._kept:
                return Placeholder.of(leaf.size, leaf.dtype, self._split.device, self._name(layer))
            tensor, _ = self._kept[source]
            is_changed = source in self._split.flow.edited or source in self._split.flow.hooked
            return tensor.clone() if is_changed and source in self._stage.sent_outputs else tensor

        outline = self.outlines[layer + 1]
        leaves, build = flatten("", outline, lambda each: isinstance(each, _Shape))
        return build(value(leaf.value, Output(layer, i)) for i, leaf in enumerate(leaves))

    def outputs(self) -> list[Tensor | None]:
        if self._position < self._stage.end_layer:
            raise self._other_order("no more layers")
        tensors = []
        for source in self._stage.sent_outputs:
            tensor, count = self._kept.get(source, (None, 0))
            require_present([tensor])
            if tensor is not None and edit_count(tensor) != count:
                raise ArgumentError(
                    f"the model changed {self._name(source.layer)} in place, as it was not seen to "
                    "do on the sample, and a later stage needs it; change a copy"
                )
            tensors.append(tensor)
        return tensors


def _check_flags(keywords: Mapping[str, Any], sample: Mapping[str, Any]) -> None:
    """A flag such as `output_router_logits` may make the model collect from layers as they run."""
    for name, value in keywords.items():
        if value is True and sample.get(name) is not True:
            raise ArgumentError(
                f"{name}=True may change what passes between the layers; give it to pipeline.auto "
                "too"
            )


@contextlib.contextmanager
def _without_nested_tensors() -> Iterator[None]:
    """In inference, `nn.TransformerEncoder` would pass those between its layers."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)

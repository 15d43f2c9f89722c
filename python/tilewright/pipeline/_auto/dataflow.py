"""Watches one forward pass of the whole model, to learn what each layer depends on."""

import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tilewright._torch_private.aliases import root
from tilewright._torch_private.module_calls import intercepted
from tilewright._torch_private.version_counters import versions
from tilewright.pipeline._auto import placeholders, randomness
from tilewright.pipeline._auto.layers import named_slots, possible_layers, tensor_in
from tilewright.pipeline._runner.batch import TARGET, Batch
from tilewright.pipeline._runner.containers import flatten
from tilewright.pipeline._runner.splitting import graph_below, leaves_among

INPUTS = -1  # in place of a layer's position
PLAIN = (type(None), int, float, str, torch.dtype, torch.device)


class Output(NamedTuple):
    """A leaf of what a layer returns, or of the model's inputs. It can be sent to later stages."""

    layer: int
    leaf: int


class _Interior(NamedTuple):
    """A tensor that a layer computed or wrote, but did not return."""

    layer: int


Source = Output | _Interior | str  # a string names a parameter or a buffer


@dataclasses.dataclass
class Dataflow:
    """Layers go by their positions in the order of calls. The last one includes the loss."""

    layers: list[nn.Module] = dataclasses.field(default_factory=list)
    uses: list[set[Source]] = dataclasses.field(default_factory=list)
    edited: set[Source] = dataclasses.field(default_factory=set)  # changed in place
    hooked: set[Source] = dataclasses.field(default_factory=set)  # by code between the layers
    impure: set[int] = dataclasses.field(default_factory=set)  # cannot be run twice
    opaque: set[int] = dataclasses.field(default_factory=set)  # return what cannot be sent
    target_readers: set[int] = dataclasses.field(default_factory=set)
    given_target: set[int] = dataclasses.field(default_factory=set)  # as an argument
    # The attributes in which layers leave results, such as an auxiliary loss, with their layouts.
    stored: dict[str, tuple[torch.Size, torch.dtype]] = dataclasses.field(default_factory=dict)
    # By `model.training`, the generators that the forward draws from.
    generators: dict[bool, set[str]] = dataclasses.field(default_factory=dict)

    def merge(self, other: "Dataflow") -> None:
        """Adds what the same layers do in another mode."""
        for own, more in zip(self.uses, other.uses, strict=True):
            own |= more
        self.edited |= other.edited
        self.hooked |= other.hooked
        self.stored |= other.stored
        self.impure |= other.impure
        self.opaque |= other.opaque
        self.target_readers |= other.target_readers
        self.given_target |= other.given_target
        for mode, names in other.generators.items():
            self.generators[mode] = self.generators.get(mode, set()) | names

    def crossing(self, position: int) -> list[Output]:
        """What a cut before the layer at `position` must send."""
        used = set[Source]().union(*self.uses[position:])
        return sorted(each for each in used if isinstance(each, Output) and each.layer < position)

    def weights(self, start: int, end: int) -> set[str]:
        return {each for uses in self.uses[start:end] for each in uses if isinstance(each, str)}

    def barriers(self, names: list[str]) -> dict[int, str]:
        """The positions before which no cut is possible, each with the reason."""
        spans = [
            (layer, len(names) - 1, f"{names[layer]} returns an object other than tensors")
            for layer in sorted(self.opaque)
        ]
        first_users: dict[str, int] = {}
        for user, uses in enumerate(self.uses):
            reader = names[user] if user + 1 < len(names) else "the model's last part"
            for source in sorted(uses, key=repr):
                if isinstance(source, _Interior):
                    reason = f"{reader} reads a tensor that {names[source.layer]} does not return"
                    spans.append((source.layer, user, reason))
                elif isinstance(source, str) and source in self.edited:
                    first = first_users.setdefault(source, user)
                    reason = f"{names[first]} and {reader} share {source}, which the model changes"
                    spans.append((first, user, reason))
        return {at: why for first, last, why in spans[::-1] for at in range(first + 1, last + 1)}


def trace(
    model: nn.Module,
    batch: Batch,
    forward: Callable[[Batch], Any],
    loss: Callable[[Any, Any], Any],
    device: torch.device,
) -> Dataflow:
    layers = possible_layers(model)
    tracer, before = _Tracer(model, layers, batch), randomness.states(device)
    with intercepted(layers, tracer.call_layer), tracer:
        output = forward(batch)
    after = randomness.states(device)
    with tracer:
        value = loss(output, batch.target)
    tracer.finish((output, value, list(model.buffers())))
    tracer.flow.generators[model.training] = {n for n in before if before[n] != after[n]}
    return tracer.flow


class _Tracer(TorchFunctionMode):
    """Follows each tensor back to its sources, through the code between the layers."""

    def __init__(self, model: nn.Module, layers: list[nn.Module], batch: Batch) -> None:
        super().__init__()
        self.flow = Dataflow()
        self._sources: MutableMapping[Tensor, frozenset[Source]] = WeakIdKeyDictionary()
        self._written: MutableMapping[Tensor, frozenset[Source]] = WeakIdKeyDictionary()
        self._reads: list[tuple[int, frozenset[Source]]] = []
        self._is_in_layer = self._is_paused = False
        self._paths = {module: path for path, module in model.named_modules()}
        self._slots = named_slots(model)
        self._weights = {name: tensor_in(slot) for name, slot in self._slots.items()}
        for name, weight in reversed(self._weights.items()):  # so that the first name stays
            self._sources[weight] = frozenset([name])
        self._target = {id(each) for each in batch.tensors(TARGET)}
        self._arguments: set[int] = set()  # the tensors that the current layer was given
        self._attributes = {layer: _attributes(layer) for layer in layers}
        for leaf in batch.leaves:
            if isinstance(leaf.value, Tensor):
                self._sources[leaf.value] = frozenset()
        for index, leaf in enumerate(flatten("", batch.inputs)[0]):
            if isinstance(leaf.value, Tensor):
                self._sources[leaf.value] = frozenset([Output(INPUTS, index)])
                # Tokens and masks are small, and other batches may take branches that read them.
                if not leaf.value.is_floating_point():
                    self._reads.append((0, self._sources[leaf.value]))

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        given = list(placeholders.tensors_in((args, kwargs)))
        self._note_target(given)
        if self._is_in_layer and any(map(self._is_from_elsewhere, given)):
            self.flow.impure.add(len(self.flow.layers) - 1)
        if func is Tensor.register_hook and not self._is_in_layer:
            self.flow.hooked |= self._of(given)
        before = versions(given)
        result = func(*args, **kwargs)
        written = [
            each
            for each, old, new in zip(given, before, versions(given), strict=True)
            if old != new
        ]
        made = [t for t in placeholders.tensors_in(result) if all(t is not e for e in given)]
        is_read = placeholders.name_of(func) in placeholders.READS
        if made or written or is_read:
            self._record(self._of(placeholders.operands(func, args, kwargs)), made, written)
        if is_read and not self._is_in_layer:
            self._reads.append((max(len(self.flow.layers) - 1, 0), self._of(given)))
        return result

    def _record(
        self, sources: frozenset[Source], made: list[Tensor], written: list[Tensor]
    ) -> None:
        flow, position = self.flow, len(self.flow.layers) - 1
        if self._is_in_layer:
            flow.uses[position] |= sources
            sources = frozenset([_Interior(position)])
        for each in written:
            changed = self._of([each, root(each)])
            flow.edited |= changed
            if self._is_in_layer and changed != sources:
                flow.impure.add(position)
            # A weight keeps its name, so that those who share it stay in one stage.
            if not (self._is_in_layer and any(isinstance(source, str) for source in changed)):
                self._written[root(each)] = self._written.get(root(each), frozenset()) | sources
        for each in made:
            self._sources[each] = sources

    def _of(self, tensors: Iterable[Tensor]) -> frozenset[Source]:
        found = [(self._sources.get(t, ()), self._written.get(root(t), ())) for t in tensors]
        return frozenset(source for pair in found for sources in pair for source in sources)

    def _is_from_elsewhere(self, tensor: Tensor) -> bool:
        """Whether a tensor of this pass came to the layer by a way that later passes overwrite."""
        if id(tensor) in self._arguments or tensor not in self._sources:
            return False
        sources = self._sources[tensor]
        is_weight = any(self._weights.get(each) is tensor for each in sources)  # type: ignore[arg-type]
        return not is_weight and sources != {_Interior(len(self.flow.layers) - 1)}

    def _note_target(self, tensors: Iterable[Tensor]) -> None:
        if not self._target.isdisjoint(map(id, tensors)):
            self.flow.target_readers.add(max(len(self.flow.layers) - 1, 0))

    def _use(self, values: Any) -> None:
        """The autograd graph shows dependencies through kernels that PyTorch does not see."""
        tensors = [each for each in _leaves(values) if isinstance(each, Tensor)]
        self._note_target(tensors)
        graph = graph_below(each for each in tensors if each.grad_fn is not None)
        self.flow.uses[-1] |= self._of(tensors + leaves_among(graph))

    def call_layer(
        self, layer: nn.Module, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._is_in_layer:
            return call(*args, **kwargs)
        flow, position = self.flow, len(self.flow.layers)
        flow.layers.append(layer)
        flow.uses.append(set())
        self._is_paused = True
        self._use((args, kwargs, list(layer.parameters()), list(layer.buffers())))
        buffers = {each: each.clone() for each in layer.buffers()}
        arguments = _leaves((args, kwargs))
        self._arguments = set(map(id, arguments))
        if not self._arguments.isdisjoint(self._target):
            flow.given_target.add(position)

        self._is_in_layer, self._is_paused = True, False
        output = call(*args, **kwargs)
        self._is_in_layer, self._is_paused = False, True

        self._use(output)
        flow.stored |= {
            f"{self._paths[module]}.{name}": (value.shape, value.dtype)
            for module in layer.modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and value.grad_fn and value in self._sources
        }
        changed = [each for each, old in buffers.items() if not torch.equal(each, old)]
        flow.edited |= self._of(changed)
        if (
            changed
            or not _are_identical(self._attributes[layer], _attributes(layer))
            or not _are_identical(arguments, _leaves((args, kwargs)))
            or not all(isinstance(each, (Tensor, *PLAIN)) for each in arguments)
        ):
            flow.impure.add(position)
        leaves, build = flatten("", output)
        values = [self._output(leaf.value, Output(position, i)) for i, leaf in enumerate(leaves)]
        output = build(iter(values))
        self._is_paused = False
        return output

    def _output(self, value: Any, source: Output) -> Any:
        """A copy, so that it has no other source, and so that the layer's graph is freed."""
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            if not isinstance(value, PLAIN):
                self.flow.opaque.add(source.layer)
            return value
        leaf = value.detach().requires_grad_(value.requires_grad)
        copy = leaf.clone()
        self._sources[leaf] = self._sources[copy] = frozenset([source])
        return copy

    def finish(self, results: Any) -> None:
        """Buffers inside layers are no results, since only their own stage has them."""
        flow = self.flow
        if not flow.layers:
            return
        output, loss, buffers = results
        inner = {id(each) for layer in flow.layers for each in layer.buffers()}
        self._use((output, loss, [each for each in buffers if id(each) not in inner]))
        flow.edited |= {
            name
            for name, weight in self._weights.items()
            if getattr(*self._slots[name], None) is not weight
        }
        # Every stage that runs a read needs the value, and so does every later one.
        for position, sources in self._reads:
            for uses in flow.uses[position:]:
                uses |= sources
        for user, uses in enumerate(flow.uses):
            uses.discard(_Interior(user))
            flow.impure |= {each.layer for each in uses if isinstance(each, _Interior)}


def _leaves(tree: Any) -> list[Any]:
    return [leaf.value for leaf in flatten("", tree)[0]]


def _attributes(layer: nn.Module) -> list[Any]:
    """Without functions, since one of them takes over the layer's calls."""
    values = (value for module in layer.modules() for value in vars(module).values())
    return [*layer.buffers(), *(each for each in values if not callable(each))]


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))

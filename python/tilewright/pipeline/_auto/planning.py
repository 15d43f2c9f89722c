"""`pipeline.auto`: traces and measures a model, chooses and checks a cut, and makes a Runner."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, SupportsFloat

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from tilewright._core.pipeline import Costs, Partition, build, memory_cap, partition, simulate
from tilewright._errors import ArgumentError
from tilewright._timing import format_time
from tilewright._torch_private.dynamo import uncompiled
from tilewright._torch_private.modules import is_ordinary
from tilewright.pipeline._auto import checking, measuring, weights
from tilewright.pipeline._auto.layers import tensor_in
from tilewright.pipeline._auto.model_stage import ModelStage
from tilewright.pipeline._auto.split_model import LABELS, SplitModel
from tilewright.pipeline._runner.batch import Batch, common_rows, microbatch_sizes
from tilewright.pipeline._runner.communicator import Communicator, require_process_group
from tilewright.pipeline._runner.loss_weighting import check_reduction
from tilewright.pipeline._runner.microbatches import split_batch
from tilewright.pipeline._runner.runner import Runner
from tilewright.pipeline._runner.stage import DATA_PARALLEL, Loss
from tilewright.pipeline._runner.state import restoring_state

_MAX_PARTS = 512  # the most layers that `partition` takes

Memory = float | str | Sequence[float | str] | None


class ModelRunner(Runner):
    """The Runner that `auto` returns. Printing it shows the cut."""

    def __init__(
        self, found: Partition, layers: list[str], *arguments: Any, **options: Any
    ) -> None:
        super().__init__(found.schedule, *arguments, costs=found.costs, **options)
        self._partition, self._layers = found, layers

    @property
    def partition(self) -> Partition:
        """The cut and its schedule, with the measured costs in seconds and bytes."""
        return self._partition

    @property
    def layers(self) -> list[str]:
        """The names of the modules at which the layers of `partition` begin."""
        return list(self._layers)

    def __str__(self) -> str:
        found, lines = self._partition, []
        report = simulate(found.schedule, found.costs)
        ends = [*found.starts[1:], len(self._layers)]
        for rank, (start, end) in enumerate(zip(found.starts, ends, strict=True)):
            names = " to ".join(dict.fromkeys([self._layers[start], self._layers[end - 1]]))
            recomputed = sum(start <= each < end for each in found.recomputed)
            lines.append(
                f"rank {rank}: {names}, {recomputed} of {end - start} layers recomputed, "
                f"{report.peak_memory[rank] / 2**20:.1f} MiB"
            )
        step, bound = format_time(report.makespan), format_time(found.lower_bound)
        return "\n".join([*lines, f"a step should take {step}, and no cut takes under {bound}"])


def auto(
    model: nn.Module,
    /,
    *inputs: Any,
    target: Any = None,
    microbatches: int = 8,
    memory: Memory = None,
    loss: Loss | None = None,
    group: dist.ProcessGroup | None = None,
    data_group: dist.ProcessGroup | None = None,
    device: torch.device | str | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    count: Callable[[Any], SupportsFloat] | None = None,
    check_loss: bool = True,
    **keywords: Any,
) -> ModelRunner:
    """Cuts an unsplit model into a stage for each rank, and returns their Runner.

    Every rank calls this with the same model, and with a whole sample batch: `inputs`, `target`
    and `keywords` are what `step` will take. The cut, the schedule and the layers to recompute are
    chosen from measured costs, and the stages are checked against the whole model. Afterwards the
    weights of other ranks' layers are on the meta device. A model that starts there needs `load`.

    Args:
        microbatches: How many a batch is divided into.
        memory: A cap for each rank, in bytes or as a size such as "2GiB". It counts weights,
            gradients, Adam's two moments, activations and temporaries.
        loss: `loss(output, target)` of a microbatch. By default the model computes its own loss,
            given `labels=target`.
        check_loss: Whether to refuse a model or a loss that mixes the rows of a batch.
        group, data_group, device, reduction, count: As for a Runner.
    """
    require_process_group()
    comm = Communicator(group, device)
    replicas = Communicator(data_group, comm.device) if data_group is not None else None
    batch = Batch(inputs, target, keywords)

    def prepare() -> str:
        _check_arguments(model, batch, loss, microbatches, memory, comm.size)
        check_reduction(loss, reduction, count)
        kinds = {each.device.type for each in model.parameters()}
        if device is None and len(kinds) == 1 and comm.can_send(kind := kinds.pop()):
            comm.set_device(kind)
        weights.compute_buffers(model, comm.device)
        if isinstance(loss, nn.Module):
            loss.to(comm.device)
        shapes = [(name, each.shape, each.dtype) for name, each in model.named_parameters()]
        return hashlib.sha256(repr((shapes, microbatches, memory)).encode()).hexdigest()

    with (replicas or Communicator.alone(comm.device)).sharing_refusals():
        if len(set(comm.run_on_all(prepare))) > 1:
            raise ArgumentError("the ranks were given different models, microbatches or memory")
        comm.connect()
    with (
        torch.enable_grad(),
        restoring_state([model, loss], comm.device),
        weights.standing_in(model, comm.device),
    ):
        planner = _Planner(comm, replicas, model, loss, batch, microbatches)
        found = planner.choose(memory)
        starts = [planner.cuts[each] for each in found.starts]
        parts = planner.split.ranges(planner.cuts)
        recomputed = [layer for each in found.recomputed for layer in range(*parts[each])]
        planner.check(starts, recomputed)
        if check_loss:
            planner.check_microbatches(reduction, count)

    split = planner.split
    ranges = split.ranges(starts)
    held = [split.weights(*each) for each in ranges]
    own = {name for name in split.slots if split.canonical[name] in held[comm.rank]}
    with weights.keeping_only(split.slots, own, comm.device) as unfilled:
        stage = ModelStage(split, *ranges[comm.rank], recomputed)
        stage.unfilled = unfilled
        _share_buffers(comm, split)
        return ModelRunner(
            found,
            [split.names[each] for each in planner.cuts],
            {comm.rank: stage},
            split.loss,
            reduction=reduction,
            count=count,
            # The model's own loss cannot be run again on its outputs, and has been checked above.
            check_loss=check_loss and loss is not None,
            tied=_ties(split, held),
            group=group,
            data_group=data_group,
            device=comm.device,
        )


def _takes_labels(model: nn.Module) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return any(each.name == LABELS or each.kind is each.VAR_KEYWORD for each in parameters)


def _check_arguments(
    model: nn.Module, batch: Batch, loss: Loss | None, microbatches: int, memory: Memory, ranks: int
) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"the model is a {type(model).__name__}, not an nn.Module")
    if uncompiled(model) is not model:
        raise ArgumentError("a compiled model cannot be cut; compile its blocks instead")
    for name, module in model.named_modules():
        if isinstance(module, (*DATA_PARALLEL, FSDPModule)):
            raise ArgumentError(
                f"{name or 'the model'} is wrapped in {type(module).__name__}; give the plain "
                "model and a data_group, and shard runner.stages afterwards if you wish"
            )
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise ArgumentError(f"{name} is lazy; call the model once, so that it has its weights")
    _check_distinct_memory(model)
    if batch.target is None or not (batch.inputs or batch.keywords):
        raise ArgumentError("auto needs a sample on every rank: the inputs, and target=")
    if loss is None and LABELS in batch.keywords:
        raise ArgumentError(f"the model's {LABELS} are the target, so leave {LABELS}= out")
    if loss is None and not _takes_labels(model):
        raise ArgumentError(
            f"the model's forward takes no {LABELS}=; give loss=, a function of its output and the "
            "target"
        )
    if loss is not None and not callable(loss):
        raise ArgumentError(f"loss is a {type(loss).__name__}, not a function")
    # This refuses a wrong count or cap now, and not after the measurements.
    build("1f1b", ranks, microbatches)
    if memory is not None:
        memory_cap(memory, Costs(activations="1KiB"))


def _check_distinct_memory(model: nn.Module) -> None:
    """On different ranks, one of two such parameters would miss the other's updates."""
    firsts: dict[int, tuple[str, Tensor]] = {}
    for name, weight in model.named_parameters():
        if is_ordinary(weight) and weight.data_ptr():
            other, first = firsts.setdefault(weight.data_ptr(), (name, weight))
            if first is not weight and (first.requires_grad or weight.requires_grad):
                raise ArgumentError(
                    f"{other} and {name} are two parameters in the same memory, which ranks "
                    "cannot share; to tie them, assign the parameter itself and not its data"
                )


def _share_buffers(comm: Communicator, split: SplitModel) -> None:
    """Like tied weights, the buffers that every stage has begin as the first stage's."""
    for name in sorted(split.shared):
        buffer = tensor_in(split.slots[name]).detach()
        value = buffer.clone(memory_format=torch.contiguous_format)
        comm.broadcast(value, 0)
        if not torch.equal(buffer, value):
            buffer.copy_(value)


def _ties(split: SplitModel, held: list[set[str]]) -> list[dict[int, str]]:
    ties = [
        {rank: name for rank, names in enumerate(held) if name in names}
        for name in dict.fromkeys(split.canonical.values())
        if isinstance(tensor_in(split.slots[name]), nn.Parameter)
    ]
    return [each for each in ties if len(each) > 1]


class _Planner:
    """Every rank makes the same calls, and they succeed on all ranks and replicas or on none."""

    split: SplitModel
    cuts: list[int]

    def __init__(
        self,
        comm: Communicator,
        replicas: Communicator | None,
        model: nn.Module,
        loss: Loss | None,
        batch: Batch,
        microbatches: int,
    ) -> None:
        self._comm, self._replicas = comm, replicas or Communicator.alone(comm.device)
        self._batch, self._microbatches = batch, microbatches

        def trace() -> tuple[list[str], list[int]]:
            self._sizes = microbatch_sizes(common_rows([batch.rows()], microbatches), microbatches)
            sample = split_batch(batch, self._sizes)[0].copy()
            self.split = SplitModel(model, loss, sample, comm.device)
            self.cuts = self.split.cuts(comm.size, _MAX_PARTS)
            return self.split.names, self.cuts

        layers = self._on_all(trace)
        if any(other != layers[0] for each in self._replicas.gather(layers) for other in each):
            raise ArgumentError("the model calls different layers on different ranks")
        # The ranks' samples may differ, but both ends of a link must agree on what it carries.
        layers, self.split.flow.layers = self.split.flow.layers, []  # modules are not sent
        flows = [
            each
            for pipeline in self._replicas.gather(comm.gather(self.split.flow))
            for each in pipeline
        ]
        self.split.flow.layers = layers
        for each in flows:
            self.split.flow.merge(each)

    def _on_all(self, function: Callable[[], Any]) -> list[Any]:
        with self._replicas.sharing_refusals():
            return self._comm.run_on_all(function)

    def choose(self, memory: Memory) -> Partition:
        comm, may_recompute = self._comm, memory is not None
        samples = self._on_all(
            lambda: measuring.sample_parts(
                self.split, self.cuts, comm.size, may_recompute=may_recompute
            )
        )
        # Replicas must make the same cut, so all use the first one's figures.
        costs, checkpoint, temporary = self._replicas.gather(measuring.combine(comm, samples))[0]
        return partition(
            comm.size,
            self._microbatches,
            costs,
            memory,
            checkpoint=checkpoint,
            temporary=temporary,
            reproducible=True,
        )

    def check(self, starts: list[int], recomputed: list[int]) -> None:
        """The ranks share out the modes."""

        def check_own_modes() -> None:
            for mode in self.split.modes[self._comm.rank :: self._comm.size]:
                checking.check_stages(self.split, starts, recomputed, mode)

        self._on_all(check_own_modes)

    def check_microbatches(
        self, reduction: str, count: Callable[[Any], SupportsFloat] | None
    ) -> None:
        def check() -> None:
            sizes, rest = self._sizes[:2], sum(self._sizes[2:])
            if len(sizes) > 1 and self._comm.rank == self._comm.size - 1:
                pair = split_batch(self._batch, [sum(sizes), rest])[0]
                checking.check_microbatches(self.split, pair, sizes, reduction, count)

        self._on_all(check)

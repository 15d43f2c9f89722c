"""Trains a model that is split over several processes."""

import contextlib
import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, SupportsFloat

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tilewright._core.pipeline import Costs, Schedule
from tilewright._errors import ArgumentError, Error, ScheduleError
from tilewright.offload import Offloader
from tilewright.pipeline._runner import sharding, tied_weights
from tilewright.pipeline._runner.batch import Batch, microbatch_sizes
from tilewright.pipeline._runner.call_checker import CallChecker, CallDescription, check_scales
from tilewright.pipeline._runner.checkpoints import checkpoint
from tilewright.pipeline._runner.checkpoints.named_state import PipelineState
from tilewright.pipeline._runner.communicator import Communicator, require_process_group
from tilewright.pipeline._runner.first_step import FirstStepExecutor
from tilewright.pipeline._runner.gradients import GradientSync
from tilewright.pipeline._runner.loss_check import LossCheck
from tilewright.pipeline._runner.loss_weighting import LossWeighting, check_reduction
from tilewright.pipeline._runner.microbatches import Microbatches, join_outputs, split_batch
from tilewright.pipeline._runner.stage import (
    Loss,
    Modules,
    StageModule,
    choose_device,
    modules_by_stage,
)
from tilewright.pipeline._runner.step import Program, RankContext, StepData, StepExecutor
from tilewright.pipeline._runner.transfers import Links

# One batch can hide a wrong loss, as when a model's first outputs are all zero.
_CHECKED_CALLS = 3


class Runner:
    """Trains the stages of a model in the order of a schedule, on `torch.distributed`.

    Every rank of the group makes the Runner, and then makes the same calls. A mistake in the
    arguments of one rank raises on all.

    Args:
        schedule: The same on every rank.
        stages: A list of all the stages' modules, or a dict from the numbers of this rank's stages
            to theirs. Each returns the next one's positional arguments.
        loss: `loss(output, target)` of a microbatch. Only `predict` works without it.
        reduction: Whether `loss` returns a "mean" or a "sum".
        count: `count(target)` is the number of things, such as tokens, that a microbatch's loss is
            the mean of. By default it is found from the loss, or else taken to be the rows.
        check_loss: Whether to refuse a loss that is found not to add up over microbatches, such as
            the root of a mean or a contrastive loss.
        tied: Tied weights, each as a dict from stages, or "loss", to the weight's name there.
            Weights that the modules in `stages` and the loss visibly share need no entry.
        group: The ranks of this pipeline; all ranks by default.
        data_group: The ranks that run these same stages on other data.
        device: Where to move this rank's stages. By default they must be on the CPU or the
            current GPU, whichever the group can send from.
        costs: The costs that the schedule was planned for, the same on every rank. They only
            decide when each receive is posted.
        offloader: Offloads saved activations, and reloads them in the order of the schedule.
    """

    def __init__(
        self,
        schedule: Schedule,
        stages: Modules,
        loss: Loss | None = None,
        *,
        reduction: Literal["mean", "sum"] = "mean",
        count: Callable[[Any], SupportsFloat] | None = None,
        check_loss: bool = True,
        tied: tied_weights.Tied = (),
        group: dist.ProcessGroup | None = None,
        data_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        costs: Costs | None = None,
        offloader: Offloader | None = None,
    ) -> None:
        require_process_group()
        self._comm = comm = Communicator(group, device)
        if data_group is None and isinstance(stages, Iterable):
            data_group = sharding.group_of(
                stages.values() if isinstance(stages, Mapping) else stages
            )
        replicas = None if data_group is None else Communicator(data_group, comm.device)
        self._replicas, self._schedule, self._offloader = replicas, schedule, offloader
        self._reduction, self._count = reduction, count
        self._checks_left = dict.fromkeys(("step", "evaluate"), _CHECKED_CALLS if check_loss else 0)
        self._is_broken = False

        def make_stages() -> tuple[bytes, tied_weights.LocalTies]:
            self._check_options(costs)
            check_reduction(loss, reduction, count)
            self._programs = {
                training: Program(schedule.program(comm.rank, costs, training=training))
                for training in (False, True)
            }
            modules = modules_by_stage(stages)
            self._stages = self._own_stages(modules, loss)
            sharding.check_meshes(self._modules(), replicas)
            digest = hashlib.sha256(f"{schedule.csv()}{costs or Costs()}".encode()).digest()
            return digest, tied_weights.find_local_ties(modules, loss, tied, schedule.stages)

        def find_ties() -> dict[str, list[str]]:
            places = tied_weights.merge_ties(local_ties, self._placement[-1])
            visible = tied_weights.weight_names(modules_by_stage(stages))
            self._gradients = GradientSync(
                comm, replicas, self._placement, self._stages, places, visible
            )
            return self._gradients.tie_signatures()

        with self._with_replicas():
            digests, local_ties = zip(*comm.run_on_all(make_stages), strict=True)
            if len(set(digests)) > 1:
                raise ScheduleError(
                    "the ranks were given different schedules or costs; a search must start from "
                    "the same costs on all"
                )
            if len(set(comm.gather(replicas and replicas.size))) > 1:
                raise ArgumentError("all ranks must give a data_group of one size, or none must")
            self._placement = schedule.placement
            choose_device(comm, self._stages.values(), device)
            tied_weights.check_ties(comm.run_on_all(find_ties))
        if replicas:
            with comm.sharing_refusals():
                self._join_replicas(replicas)
        links = Links(comm, self._placement)
        links.separate(replicas)
        self._gradients.broadcast_weights()
        self._rank = RankContext(
            self._stages, links, replicas, offloader, self._gradients.check_reached
        )
        self._calls = CallChecker(comm, self._placement, self._stages, schedule.microbatches)

    @property
    def stages(self) -> dict[int, nn.Module]:
        """This rank's modules, by the numbers of their stages."""
        return {index: stage.module for index, stage in self._stages.items()}

    def parameters(self) -> list[nn.Parameter]:
        """This rank's parameters, each once, for its optimiser."""
        return self._gradients.parameters()

    def step(
        self, /, *inputs: Any, target: Any = None, loss_scale: float = 1.0, **keywords: Any
    ) -> Tensor:
        """Adds the gradients of the batch's loss times `loss_scale`, as `backward` would.

        `inputs` go to the first stage and `target` to the loss; other ranks may leave them out.
        `keywords` go to every stage that takes them. Tensors are divided along their first axis.
        Returns the loss, unscaled, on every rank. If a scaled gradient overflows on one rank, the
        gradients of all become NaN, so that their GradScalers skip the step together.
        """
        loss: Tensor = self._run("step", Batch(inputs, target, keywords), loss_scale)
        return loss

    @torch.no_grad()
    def evaluate(self, /, *inputs: Any, target: Any = None, **keywords: Any) -> Tensor:
        """The loss that `step` would return, from forward passes alone."""
        loss: Tensor = self._run("evaluate", Batch(inputs, target, keywords))
        return loss

    @torch.no_grad()
    def predict(self, /, *inputs: Any, **keywords: Any) -> Any:
        """The last stage's output for the whole batch on its rank, and None on the others."""
        return self._run("predict", Batch(inputs, None, keywords, has_loss=False))

    def grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm over all ranks' `parameters`, on every rank. A tied weight counts once."""
        if not norm_type > 0:
            raise ArgumentError(f"norm_type must be positive, not {norm_type}")
        with self._aborting_on_failure():
            return self._gradients.norm(norm_type)

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """`torch.nn.utils.clip_grad_norm_` for the whole model. Returns the norm before it."""
        if not max_norm >= 0:
            raise ArgumentError(f"max_norm must not be negative, but is {max_norm}")
        norm = self.grad_norm(norm_type)
        self._gradients.clip((max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def save(
        self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        """Saves the weights, buffers and random state of all ranks, and their optimisers' state.

        All ranks call this, with a folder that they share. A checkpoint that is already there
        stays whole until the new one is.
        """
        checkpoint.save(self._state(), folder, optimizer)

    def load(
        self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        """Reads this rank's part of a checkpoint from `save`, or of a pretrained model's folder.

        All ranks call this. The checkpoint may be from another cut, or another number of ranks.
        If a tensor is missing or does not match, all ranks raise, and nothing is changed.
        """
        checkpoint.load(self._state(), folder, optimizer)

    def gather(self) -> dict[str, Any] | None:
        """A copy of the unsplit model's `state_dict` on the CPU of the first rank, else None."""
        return self._state().gather()

    def _modules(self) -> list[nn.Module]:
        """Those of the stages and of the loss."""
        return [stage.owned for stage in self._stages.values()]

    def _state(self) -> PipelineState:
        self._require_unbroken()
        return PipelineState(self._comm, self._replicas, self._stages, self._gradients.tie_labels())

    def _require_unbroken(self) -> None:
        if self._is_broken:
            raise RuntimeError("an earlier call failed part-way, and broke the process group")

    def _check_options(self, costs: Costs | None) -> None:
        schedule, comm = self._schedule, self._comm
        if not isinstance(schedule, Schedule):
            raise ArgumentError(
                "schedule must come from pipeline.build, search or read_csv, not be a "
                f"{type(schedule).__name__}"
            )
        if schedule.ranks != comm.size:
            raise ScheduleError(
                f"the schedule is for {schedule.ranks} ranks, but the group has {comm.size}"
            )
        if schedule.offloads and self._offloader is None:
            raise ScheduleError("the schedule offloads activations, so it needs an offloader")
        if not isinstance(costs, Costs | None):
            raise ArgumentError(f"costs is a {type(costs).__name__}, not a pipeline.Costs")
        if not isinstance(self._offloader, Offloader | None):
            raise ArgumentError(f"offloader is a {type(self._offloader).__name__}, no Offloader")

    def _own_stages(
        self, modules: dict[int, nn.Module], loss: Loss | None
    ) -> dict[int, StageModule]:
        count, own = self._schedule.stages, self._schedule.stages_of(self._comm.rank)
        if not modules.keys() >= set(own) or max(modules) >= count:
            raise ArgumentError(
                f"the schedule has {count} stages, and this rank runs {own}, but it was given "
                f"modules for {sorted(modules)}"
            )
        return {i: StageModule(i, modules[i], loss if i == count - 1 else None) for i in own}

    def _join_replicas(self, replicas: Communicator) -> None:
        weights = [(weight.shape, weight.dtype) for weight in self._gradients.weights()]
        own = list(self._stages), weights, self._comm.device.type
        if any(other != own for other in replicas.gather(own)):
            raise ArgumentError("the ranks of data_group must all run the same stages")
        replicas.set_device(self._comm.device)
        replicas.connect()

    def _with_replicas(self) -> AbstractContextManager[None]:
        return self._replicas.sharing_refusals() if self._replicas else contextlib.nullcontext()

    def _run(self, method: str, batch: Batch, loss_scale: float = 1.0) -> Any:
        self._require_unbroken()
        with self._aborting_on_failure(unless=Error):
            work = self._prepare(method, batch, loss_scale)
        training, layout = method == "step", work.layout
        executor = FirstStepExecutor if layout.boundaries is None else StepExecutor
        step = executor(self._rank, self._programs[training], work)

        with self._aborting_on_failure():
            if training:
                self._gradients.begin_step(is_scaled=self._is_scaled(work))
            with sharding.unsharded(self._modules(), self._replicas):
                step.run()
            if training:
                self._gradients.sum_tied()
                # The graph that made the batch may use the stages' weights, so this comes first.
                work.microbatches.backward(self._comm, layout.holders)
                self._gradients.sum_replicas()
        if isinstance(step, FirstStepExecutor) and step.refusal:
            raise step.refusal
        layout.boundaries = step.boundaries
        with self._aborting_on_failure(unless=Error):
            loss = self._finish(work, training=training)
        if method != "predict":
            self._checks_left[method] -= len(layout.sizes) > 1
            return loss
        outputs = [output for _, output in sorted(step.outputs.items())]
        return join_outputs(outputs, layout.sizes) if outputs else None

    def _prepare(self, method: str, batch: Batch, loss_scale: float) -> StepData:
        last = self._stages.get(len(self._placement) - 1) if method != "predict" else None
        counts: list[float] | None = None

        def describe() -> CallDescription:
            nonlocal counts
            call = CallDescription.of(method, batch, self._stages, self._gradients.tie_signatures())
            if method == "step" and not torch.is_grad_enabled():
                raise ArgumentError("step needs gradients enabled; evaluate works without them")
            if not 0 < loss_scale < math.inf:
                raise ArgumentError(f"loss_scale must be positive and finite, not {loss_scale}")
            sharding.check_meshes(self._modules(), self._replicas)
            for index, stage in self._stages.items():
                stage.require_values()
                needs_target = stage.part is not None and stage.part.needs_target
                if needs_target and batch.has_loss and batch.target is None:
                    raise ArgumentError(f"{method} needs a target, since stage {index} reads it")
            if last and last.loss is None:
                raise ArgumentError(f"{method} needs a Runner that was given a loss")
            if last and batch.target is None:
                raise ArgumentError(f"{method} needs a target on the rank of the last stage")
            if last:
                counts = self._counts(batch, set(call.rows.required.values()))
            return call

        with self._with_replicas():
            layout, scale = self._calls.check(describe, batch, loss_scale)
        if self._replicas:
            are_new, scales = self._replicas.gather_numbers(layout.boundaries is None, scale)
            check_scales(scales)
            if any(are_new):  # a first step may be refused, and then all replicas must stop
                layout.boundaries = None

        guarded = self._calls.lists.guard(batch, layout.sizes)
        microbatches, weighting, check = Microbatches(guarded, layout.sizes), None, None
        if last and last.loss is not None:
            if self._checks_left[method] > 0 and len(layout.sizes) > 1:
                check = LossCheck(last.loss, guarded.target, layout.sizes, self._comm.device)
            weighting = LossWeighting(
                last,
                microbatches,
                counts=counts,
                reduction=self._reduction,
                replicas=self._replicas,
                check=check,
            )
        return StepData(layout, microbatches, weighting, scale)

    def _counts(self, batch: Batch, rows: set[int]) -> list[float] | None:
        if self._count is None or len(rows) > 1:  # the ranks are about to refuse such a batch
            return None
        sizes = microbatch_sizes(rows.pop(), self._schedule.microbatches)
        parts = split_batch(self._calls.lists.guard(batch, sizes), sizes)
        counts = [float(self._count(part.target)) for part in parts]
        if not all(0 <= each < math.inf for each in counts):
            raise ArgumentError(f"count must be finite and not negative, but returned {counts}")
        return counts

    def _is_scaled(self, work: StepData) -> bool:
        """Whether a GradScaler seems to be in use. Its scale may be 1, so float16 counts too."""
        kind = self._comm.device.type
        is_half = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.half
        return work.loss_scale != 1 or is_half

    def _finish(self, work: StepData, *, training: bool) -> Tensor:
        """Shares the loss with all ranks, along with any overflow or error found after the step."""
        comm, own_loss, refusal = self._comm, 0.0, None
        try:
            with self._with_replicas():
                own_loss = work.weighting.total() if work.weighting else 0.0
                work.microbatches.write_back_edits()
        except Error as error:
            refusal = comm.refusal(error)
        overflowed = training and self._gradients.has_overflowed()
        losses, refused, overflows = comm.gather_numbers(own_loss, refusal is not None, overflowed)
        if any(refused) and (refusal := comm.any_refusal(refusal)):
            if not training:
                raise refusal
            self._gradients.drop()
            raise ArgumentError(f"{refusal}. The gradients were wrong, and are now None")
        if any(overflows):
            self._gradients.fill_with_nan()
        return torch.tensor(losses[self._placement[-1]], dtype=torch.float64, device=comm.device)

    @contextlib.contextmanager
    def _aborting_on_failure(self, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except BaseException:
            self._is_broken = any(comm and comm.size > 1 for comm in (self._comm, self._replicas))
            self._rank.links.abort()
            if self._replicas:
                self._replicas.abort()
            raise

"""Trains a model that is split over several processes."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, SupportsFloat

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tilewright._core.pipeline import Costs, Schedule
from tilewright._errors import ArgumentError, Error, ScheduleError
from tilewright.offload import Offloader
from tilewright.pipeline._runner import gradients
from tilewright.pipeline._runner.agreement import Agreement, Call, check_ties
from tilewright.pipeline._runner.batch import Batch, microbatch_sizes
from tilewright.pipeline._runner.stage import (
    Loss,
    Modules,
    Stage,
    choose_device,
    modules_by_stage,
    settle,
)
from tilewright.pipeline._runner.step import Microbatch, Program, Step
from tilewright.pipeline._runner.team import Team
from tilewright.pipeline._runner.torch_private import zip_leaves


class Runner:
    """Trains the stages of a model in the order of a schedule, on `torch.distributed`.

    Every rank of the group makes the Runner, and then makes the same calls. A mistake in the
    arguments of one rank raises on all, before any microbatch is sent.

    Args:
        schedule: The same on every rank.
        stages: A list of all the stages' modules, or a dict from the numbers of this rank's stages
            to theirs. Each returns the next one's positional arguments.
        loss: `loss(output, target)` of a microbatch. Only `predict` works without it.
        reduction: Whether `loss` returns a "mean" or a "sum".
        count: `count(target)` is the number of things, such as tokens, that a microbatch's loss is
            the mean of. The default is its rows.
        tied: Weights that are one, each as a dict from stages to its name in them. Weights that
            the modules in `stages` visibly share need no entry.
        group: The ranks of this pipeline; all ranks by default.
        data_group: The ranks that run these same stages on other data.
        device: Where to move this rank's stages. By default they must be on the CPU for gloo, and
            on the current GPU for NCCL.
        costs: Those that the schedule was planned for, the same on every rank. They only say when
            best to post each receive.
        offloader: Takes saved activations, and returns them in the order of the schedule.
    """

    def __init__(
        self,
        schedule: Schedule,
        stages: Modules,
        loss: Loss | None = None,
        *,
        reduction: Literal["mean", "sum"] = "mean",
        count: Callable[[Any], SupportsFloat] | None = None,
        tied: Sequence[Mapping[int, str]] = (),
        group: dist.ProcessGroup | None = None,
        data_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        costs: Costs | None = None,
        offloader: Offloader | None = None,
    ) -> None:
        if not dist.is_initialized():
            raise ArgumentError(
                "a Runner needs a process group: start the program with torchrun, and call "
                "torch.distributed.init_process_group first"
            )
        self._team = team = Team(group, choose_device(device, group))
        self._replicas = None if data_group is None else Team(data_group, team.device)
        self._schedule, self._offloader = schedule, offloader
        self._reduction, self._count = reduction, count
        self._is_broken = False

        def adopt() -> tuple[bytes, list[set[gradients.Place]]]:
            self._check_options(costs)
            self._programs = {
                training: Program(schedule.program(team.rank, costs, training=training))
                for training in (False, True)
            }
            modules = modules_by_stage(stages)
            self._stages = self._own_stages(modules, loss)
            settle(self._stages.values(), team.device, move=device is not None)
            ties = gradients.shared_places(modules)
            ties += gradients.declared_places(tied, schedule.stages)
            return hashlib.sha256(f"{schedule.csv()}{costs or Costs()}".encode()).digest(), ties

        def tie() -> dict[str, list[str]]:
            self._gradients = gradients.Gradients(
                team, self._replicas, self._placement, self._stages, ties
            )
            return self._gradients.tie_signatures()

        with self._with_replicas():
            digests, places = zip(*team.together(adopt), strict=True)
            if len(set(digests)) > 1:
                raise ScheduleError(
                    "the ranks were given different schedules or costs; a search must start from "
                    "the same costs on all"
                )
            self._placement = schedule.placement
            ties = gradients.merge_overlapping(each for found in places for each in found)
            check_ties(team.together(tie))
        if self._replicas:
            with team.sharing_refusals():
                self._check_replicas(self._replicas)
        self._gradients.equalise()
        self._agreement = Agreement(team, self._placement, self._stages, schedule.microbatches)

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
        Returns the loss, unscaled, on every rank.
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
        outputs = self._run("predict", Batch(inputs, None, keywords))
        return zip_leaves(_join, outputs) if outputs else None

    def grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm of the whole model's gradient, on every rank. A tied weight counts once."""
        if not norm_type > 0:
            raise ArgumentError(f"norm_type must be positive, not {norm_type}")
        with self._hanging_up_on_failure():
            return self._gradients.norm(norm_type)

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """`torch.nn.utils.clip_grad_norm_` for the whole model. Returns the norm before it."""
        if not max_norm >= 0:
            raise ArgumentError(f"max_norm must not be negative, but is {max_norm}")
        norm = self.grad_norm(norm_type)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for weight in self.parameters():
            if weight.grad is not None:
                weight.grad.mul_(factor)
        return norm

    def _check_options(self, costs: Costs | None) -> None:
        schedule, team = self._schedule, self._team
        if not isinstance(schedule, Schedule):
            raise ArgumentError(
                "schedule must come from pipeline.build, search or read_csv, not be a "
                f"{type(schedule).__name__}"
            )
        if schedule.ranks != team.size:
            raise ScheduleError(
                f"the schedule is for {schedule.ranks} ranks, but the group has {team.size}"
            )
        if schedule.offloads and self._offloader is None:
            raise ScheduleError("the schedule offloads activations, so it needs an offloader")
        if not isinstance(costs, Costs | None):
            raise ArgumentError(f"costs is a {type(costs).__name__}, not a pipeline.Costs")
        if not isinstance(self._offloader, Offloader | None):
            raise ArgumentError(f"offloader is a {type(self._offloader).__name__}, no Offloader")
        if self._reduction not in ("mean", "sum"):
            raise ArgumentError(f'reduction must be "mean" or "sum", not {self._reduction!r}')
        if self._reduction == "sum" and self._count is not None:
            raise ArgumentError('count weights means, so it has no use with reduction="sum"')
        if team.size > 1 and team.device.type != "cpu" and dist.get_backend(team.group) == "gloo":
            raise ArgumentError(f"gloo cannot send tensors on {team.device}; use NCCL")

    def _own_stages(self, modules: dict[int, nn.Module], loss: Loss | None) -> dict[int, Stage]:
        count, own = self._schedule.stages, self._schedule.stages_of(self._team.rank)
        if not modules.keys() >= set(own) or max(modules) >= count:
            raise ArgumentError(
                f"the schedule has {count} stages, and this rank runs {own}, but it was given "
                f"modules for {sorted(modules)}"
            )
        declared = getattr(loss, "reduction", None)
        if declared in ("mean", "sum") and declared != self._reduction:
            raise ArgumentError(f'the loss returns a {declared}, so give reduction="{declared}"')
        return {i: Stage(i, modules[i], loss if i == count - 1 else None) for i in own}

    def _check_replicas(self, replicas: Team) -> None:
        weights = [(weight.shape, weight.dtype) for weight in self.parameters()]
        own = list(self._stages), weights
        if any(other != own for other in replicas.gather(own)):
            raise ArgumentError("the ranks of data_group must all run the same stages")

    def _with_replicas(self) -> AbstractContextManager[None]:
        return self._replicas.sharing_refusals() if self._replicas else contextlib.nullcontext()

    def _run(self, method: str, batch: Batch, loss_scale: float = 1.0) -> Any:
        if self._is_broken:
            raise RuntimeError("an earlier call failed part-way, and broke the process group")
        microbatches, shares = self._prepare(method, batch, loss_scale)
        training = method == "step"
        with self._hanging_up_on_failure():
            if training:
                self._gradients.begin_step()
            results = Step(self._programs[training], microbatches, self._offloader).run()
            if training:
                self._gradients.end_step()
            return results if method == "predict" else self._total_loss(results, shares)

    def _prepare(
        self, method: str, batch: Batch, loss_scale: float
    ) -> tuple[list[Microbatch], list[float]]:
        """Returns the microbatches and, on the last stage's rank, their shares of the loss."""
        counts: list[float] = []

        def describe() -> Call:
            call = Call.of(method, batch, self._stages, self._gradients.tie_signatures())
            if method == "step" and not torch.is_grad_enabled():
                raise ArgumentError("step needs gradients enabled; evaluate works without them")
            if not 0 < loss_scale < math.inf:
                raise ArgumentError(f"loss_scale must be positive and finite, not {loss_scale}")
            if method != "predict" and self._placement[-1] == self._team.rank:
                counts[:] = self._counts(batch, call)
            return call

        with self._hanging_up_on_failure(unless=Error), self._with_replicas():
            sizes, routes = self._agreement.reach(describe, batch)

        shares = counts
        if counts and self._reduction == "mean":
            total = torch.tensor(sum(counts), dtype=torch.float64, device=self._team.device)
            if self._replicas:
                with self._hanging_up_on_failure():
                    self._replicas.add_up(total)
            shares = [each / (total.item() or 1.0) for each in counts]
        scales = [float(share * loss_scale) for share in shares] if shares else [None] * len(sizes)
        return list(map(Microbatch, batch.divide(sizes), routes, scales)), shares

    def _counts(self, batch: Batch, call: Call) -> list[float]:
        """How much each microbatch weighs."""
        if self._stages[len(self._placement) - 1].loss is None:
            raise ArgumentError(f"{call.method} needs a Runner that was given a loss")
        if batch.target is None:
            raise ArgumentError(f"{call.method} needs a target on the rank of the last stage")
        if len(set(call.rows.values())) > 1:
            return []  # the ranks are about to refuse the batch
        sizes = microbatch_sizes(max(call.rows.values()), self._schedule.microbatches)
        if self._count is None:
            return [size if self._reduction == "mean" else 1 for size in sizes]
        counts = [float(self._count(part.target)) for part in batch.divide(sizes)]
        if not all(0 <= each < math.inf for each in counts):
            raise ArgumentError(f"count must be finite and not negative, but returned {counts}")
        return counts

    def _total_loss(self, losses: list[Tensor], shares: list[float]) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self._team.device)
        for loss, share in zip(losses, shares, strict=True):
            total.add_(loss, alpha=share)
        if losses and self._replicas:
            self._replicas.add_up(total)
        self._team.broadcast(total, self._placement[-1])
        return total

    @contextlib.contextmanager
    def _hanging_up_on_failure(self, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except BaseException:
            for team in (self._team, self._replicas):
                if team is not None and team.size > 1:
                    self._is_broken = True
                    team.hang_up()
            raise


def _join(*parts: Any) -> Any:
    if not isinstance(parts[0], Tensor):
        return parts[0]
    return torch.cat(parts) if parts[0].ndim else torch.stack(parts)

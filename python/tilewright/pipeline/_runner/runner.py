"""Trains a model that is split over several processes."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal, SupportsFloat

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tilewright._core.pipeline import Costs, Schedule
from tilewright._errors import ArgumentError, Error, ScheduleError
from tilewright.offload import Offloader
from tilewright.pipeline._runner import ties
from tilewright.pipeline._runner.agreement import Agreement, Call, check_scales
from tilewright.pipeline._runner.batch import Batch, microbatch_sizes
from tilewright.pipeline._runner.division import Division, divide
from tilewright.pipeline._runner.first_step import FirstStep
from tilewright.pipeline._runner.gradients import Gradients
from tilewright.pipeline._runner.links import Links
from tilewright.pipeline._runner.outputs import join
from tilewright.pipeline._runner.shares import Shares
from tilewright.pipeline._runner.stage import Loss, Modules, Stage, modules_by_stage, settle
from tilewright.pipeline._runner.step import Program, Rank, Step, Work
from tilewright.pipeline._runner.team import Team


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
        tied: Weights that are one, each as a dict from stages, or "loss", to its name in them.
            Weights that the modules in `stages` and the loss visibly share need no entry.
        group: The ranks of this pipeline; all ranks by default.
        data_group: The ranks that run these same stages on other data.
        device: Where to move this rank's stages. By default they must be on the CPU or the
            current GPU, whichever the group can send from.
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
        tied: ties.Tied = (),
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
        self._team = team = Team(group, device)
        self._replicas = replicas = None if data_group is None else Team(data_group, team.device)
        self._schedule, self._offloader = schedule, offloader
        self._reduction, self._count = reduction, count
        self._is_broken = False

        def adopt() -> tuple[bytes, ties.Sighting]:
            self._check_options(costs)
            self._programs = {
                training: Program(schedule.program(team.rank, costs, training=training))
                for training in (False, True)
            }
            modules = modules_by_stage(stages)
            self._stages = self._own_stages(modules, loss)
            digest = hashlib.sha256(f"{schedule.csv()}{costs or Costs()}".encode()).digest()
            return digest, ties.look(modules, loss, tied, schedule.stages)

        def tie() -> dict[str, list[str]]:
            places = ties.agree(sightings, self._placement[-1])
            visible = ties.places_of(modules_by_stage(stages))
            self._gradients = Gradients(
                team, replicas, self._placement, self._stages, places, visible
            )
            return self._gradients.tie_signatures()

        with self._with_replicas():
            digests, sightings = zip(*team.together(adopt), strict=True)
            if len(set(digests)) > 1:
                raise ScheduleError(
                    "the ranks were given different schedules or costs; a search must start from "
                    "the same costs on all"
                )
            self._placement = schedule.placement
            settle(team, self._stages.values(), device)
            ties.check_ties(team.together(tie))
        if replicas:
            with team.sharing_refusals():
                self._join_replicas(replicas)
        links = Links(team, self._placement)
        links.separate(replicas)
        self._gradients.equalise()
        self._rank = Rank(self._stages, links, replicas, offloader, self._gradients.check_reached)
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
        return self._run("predict", Batch(inputs, None, keywords))

    def grad_norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm over all ranks' `parameters`, on every rank. A tied weight counts once."""
        if not norm_type > 0:
            raise ArgumentError(f"norm_type must be positive, not {norm_type}")
        with self._hanging_up_on_failure():
            return self._gradients.norm(norm_type)

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """`torch.nn.utils.clip_grad_norm_` for the whole model. Returns the norm before it."""
        if not max_norm >= 0:
            raise ArgumentError(f"max_norm must not be negative, but is {max_norm}")
        norm = self.grad_norm(norm_type)
        self._gradients.clip((max_norm / (norm + 1e-6)).clamp(max=1.0))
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

    def _join_replicas(self, replicas: Team) -> None:
        weights = [(weight.shape, weight.dtype) for weight in self._gradients.weights()]
        own = list(self._stages), weights, self._team.device.type
        if any(other != own for other in replicas.gather(own)):
            raise ArgumentError("the ranks of data_group must all run the same stages")
        replicas.use(self._team.device)
        replicas.connect()

    def _with_replicas(self) -> AbstractContextManager[None]:
        return self._replicas.sharing_refusals() if self._replicas else contextlib.nullcontext()

    def _run(self, method: str, batch: Batch, loss_scale: float = 1.0) -> Any:
        if self._is_broken:
            raise RuntimeError("an earlier call failed part-way, and broke the process group")
        with self._hanging_up_on_failure(unless=Error):
            work = self._prepare(method, batch, loss_scale)
        training, layout = method == "step", work.layout
        program = self._programs[training]
        step: Step
        if layout.boundaries is None:
            step = FirstStep(self._rank, program, work)
        else:
            step = Step(self._rank, program, work, layout.boundaries)

        with self._hanging_up_on_failure():
            if training:
                self._gradients.begin_step(is_scaled=self._is_scaled(work))
            step.run()
            if training:
                self._gradients.add_up_ties()
                # What made the batch may have weights of the stages, so it precedes the replicas.
                work.division.backward(self._team, layout.holders)
                self._gradients.add_up_replicas()
        if isinstance(step, FirstStep) and step.refusal:
            raise step.refusal
        layout.boundaries = step.boundaries
        with self._hanging_up_on_failure(unless=Error):
            loss = self._conclude(work, training=training)
        if method != "predict":
            return loss
        outputs = [output for _, output in sorted(step.outputs.items())]
        return join(outputs, layout.sizes) if outputs else None

    def _prepare(self, method: str, batch: Batch, loss_scale: float) -> Work:
        last = self._stages.get(len(self._placement) - 1) if method != "predict" else None
        counts: list[float] | None = None

        def describe() -> Call:
            nonlocal counts
            call = Call.of(method, batch, self._stages, self._gradients.tie_signatures())
            if method == "step" and not torch.is_grad_enabled():
                raise ArgumentError("step needs gradients enabled; evaluate works without them")
            if not 0 < loss_scale < math.inf:
                raise ArgumentError(f"loss_scale must be positive and finite, not {loss_scale}")
            if last and last.loss is None:
                raise ArgumentError(f"{method} needs a Runner that was given a loss")
            if last and batch.target is None:
                raise ArgumentError(f"{method} needs a target on the rank of the last stage")
            if last:
                counts = self._counts(batch, set(call.rows.required.values()))
            return call

        with self._with_replicas():
            layout, scale = self._agreement.reach(describe, batch, loss_scale)
        if self._replicas:
            are_new, scales = self._replicas.compare(layout.boundaries is None, scale)
            check_scales(scales)
            if any(are_new):  # a first step may be refused, and then all replicas must stop
                layout.boundaries = None

        division = Division(self._agreement.lists.withhold(batch, layout.sizes), layout.sizes)
        shares = None
        if last:
            shares = Shares(
                last,
                division.parts,
                layout.sizes,
                counts=counts,
                reduction=self._reduction,
                replicas=self._replicas,
            )
        return Work(layout, division, shares, scale)

    def _counts(self, batch: Batch, rows: set[int]) -> list[float] | None:
        if self._count is None or len(rows) > 1:  # the ranks are about to refuse such a batch
            return None
        sizes = microbatch_sizes(rows.pop(), self._schedule.microbatches)
        parts = divide(self._agreement.lists.withhold(batch, sizes), sizes)
        counts = [float(self._count(part.target)) for part in parts]
        if not all(0 <= each < math.inf for each in counts):
            raise ArgumentError(f"count must be finite and not negative, but returned {counts}")
        return counts

    def _is_scaled(self, work: Work) -> bool:
        """A GradScaler's scale passes through 1, but then float16 shows that there is one."""
        kind = self._team.device.type
        is_half = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.half
        return work.loss_scale != 1 or is_half

    def _conclude(self, work: Work, *, training: bool) -> Tensor:
        """Tells all ranks the loss, and what only the whole step could show."""
        team, own_loss, refusal = self._team, 0.0, None
        try:
            with self._with_replicas():
                own_loss = work.shares.total() if work.shares else 0.0
                work.division.return_edits()
        except Error as error:
            refusal = team.refusal(error)
        overflowed = training and self._gradients.has_overflowed()
        losses, refused, overflows = team.compare(own_loss, refusal is not None, overflowed)
        if any(refused) and (refusal := team.any_refusal(refusal)):
            if not training:
                raise refusal
            self._gradients.drop()
            raise ArgumentError(f"{refusal}. The gradients were wrong, and are now None")
        if any(overflows):
            self._gradients.spoil()
        return torch.tensor(losses[self._placement[-1]], dtype=torch.float64, device=team.device)

    @contextlib.contextmanager
    def _hanging_up_on_failure(self, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except BaseException:
            self._is_broken = any(team and team.size > 1 for team in (self._team, self._replicas))
            self._rank.links.hang_up()
            if self._replicas:
                self._replicas.hang_up()
            raise

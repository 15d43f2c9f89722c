"""The time and memory of each pass, taken from the code that the Runner runs."""

import collections
import itertools
import statistics
import time
from collections.abc import Mapping, Sequence

import torch

from tilewright._core.pipeline import Schedule
from tilewright.pipeline._runner.batch import Batch
from tilewright.pipeline._runner.boundary import Boundary, Values
from tilewright.pipeline._runner.passage import Passage, Route
from tilewright.pipeline._runner.step import Microbatch, Program, Step
from tilewright.pipeline._runner.team import Team
from tilewright.pipeline._runner.torch_private import counting_bytes

Figures = dict[str, float]

_FEWEST_ROUNDS = 3
_MICROBATCHES = 4  # enough for the ranks to work, and to send, at the same time
_ROUND_TRIPS = 7


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def memory(route: Route, values: Values, batch: Batch) -> Figures:
    """The bytes that a microbatch holds after its forward pass, and after its input pass."""
    variables, constants = route.before.separate(values, route.stage.index - 1)

    def forward() -> Passage:
        passage = Passage(route)
        for receive, value in zip(passage.receive_inputs(), variables + constants, strict=True):
            receive.tensor.detach().copy_(value.detach())
        passage.forward(batch, 1.0)
        return passage

    def backward_input(passage: Passage) -> Passage:
        for receive in passage.receive_gradients():
            receive.tensor.zero_()
        passage.backward_input()
        return passage

    backward_input(forward()).backward_weight()  # allocates the weights' gradients
    with counting_bytes(route.device) as first:
        passage = forward()
    with counting_bytes(route.device) as second:
        backward_input(passage)
    return {"activations": max(sum(first), 0), "kept": max(sum(first + second), 0)}


class _TimedStep(Step):
    """Charges each pass for posting its transfers, which takes a processor's time too."""

    def __init__(self, program: Program, microbatches: Sequence[Microbatch], backward: str) -> None:
        super().__init__(program, microbatches, None)
        self._names = {"F": "forward", "B": backward, "I": backward, "W": "backward_weight"}
        self.seconds: dict[tuple[int, str], float] = collections.defaultdict(float)

    def perform(self, position: int, kind: str, stage: int, microbatch: int) -> None:
        device = self._microbatches[microbatch].routes[stage].device
        start = _now(device)
        super().perform(position, kind, stage, microbatch)
        self.seconds[stage, self._names[kind[-1]]] += _now(device) - start


def _alternating(placement: Sequence[int], microbatches: int, backward: str) -> Schedule:
    """One forward, one backward, for any placement. `backward` is "B" or "IW"."""
    last = 2 * len(placement) - 1
    actions = sorted(
        (slot + 2 * microbatch, stage, kind, microbatch)
        for microbatch in range(microbatches)
        for stage in range(len(placement))
        for slot, kinds in ((stage, "F"), (last - stage, backward))
        for kind in kinds
    )
    rows: list[list[str]] = [[] for _ in range(max(placement) + 1)]
    for _, stage, kind, microbatch in actions:
        rows[placement[stage]].append(f"{stage}{kind}{microbatch}")
    return Schedule(rows)


def pass_times(
    team: Team, placement: Sequence[int], routes: Mapping[int, Route], batch: Batch, seconds: float
) -> dict[int, Figures]:
    """From real steps, with whole and with split backward passes in turn."""
    count = _MICROBATCHES if team.size > 1 else 1
    microbatches = [Microbatch(batch, routes, 1.0)] * count
    programs = {
        name: Program(_alternating(placement, count, kinds).program(team.rank))
        for name, kinds in (("backward", "B"), ("backward_input", "IW"))
    }
    samples = collections.defaultdict(list)
    rounds, deadline, again = 0, time.perf_counter() + seconds, True
    while again:
        for backward, program in programs.items():
            step = _TimedStep(program, microbatches, backward)
            step.run()
            for key, total in step.seconds.items():
                samples[key].append(total / count)
        rounds += 1
        wish = rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline
        again = bool(team.stack(torch.tensor(int(wish), device=team.device)).all())

    figures: dict[int, Figures] = {stage: {} for stage in routes}
    for (stage, name), each in samples.items():
        figures[stage][name] = statistics.median(each)
    return figures


def transfer_times(
    team: Team, placement: Sequence[int], boundaries: Mapping[int, Boundary]
) -> list[float]:
    """For each stage, half a round trip of what it sends forward, or the last one back."""
    own = {}
    for index, pair in enumerate(itertools.pairwise(placement)):
        if team.rank in pair and pair[0] != pair[1]:
            peer = pair[pair[0] == team.rank]
            specs = boundaries[index + 1].specs
            load = [(peer, spec.empty(team.device).detach()) for spec in specs if spec]
            trips = []
            for _ in range(_ROUND_TRIPS):
                start = _now(team.device)
                for sender in pair:
                    team.exchange(*((load, []) if sender == team.rank else ([], load)))
                trips.append(_now(team.device) - start)
            own[index] = statistics.median(trips) / 2
    gathered = team.gather(own)
    times = [gathered[rank].get(index, 0.0) for index, rank in enumerate(placement[:-1])]
    return times + (times[-1:] or [0.0])

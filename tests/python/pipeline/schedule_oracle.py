"""The rules of docs/pipelines.md, written again as plainly as can be and with no thought of speed.

An action is a tuple of its stage, its kind and its microbatch.
"""

import itertools
import math
import re
from typing import NamedTuple

import pytest

from tilewright import pipeline

PEERS = {"SEND_F": (1, "RECV_F"), "SEND_B": (-1, "RECV_B")}


def parse(text):
    return [(int(s), kind, int(m)) for s, kind, m in re.findall(r"(\d+)([A-Z_]+)(\d+)", text)]


def rows_of(schedule):
    return [parse(line) for line in schedule.csv().splitlines()]


def schedule_of(rows):
    return pipeline.Schedule([[f"{s}{kind}{m}" for s, kind, m in row] for row in rows])


class Stage(NamedTuple):
    seconds: dict
    transfer: float
    activations: float
    held: float
    copy: float


def stages_for(costs, placement):
    def figure(name, stage, shared=True):
        value, rank = getattr(costs, name), placement[stage]
        if isinstance(value, tuple) and costs.per_stage:
            return value[stage]
        value = value[rank] if isinstance(value, tuple) else value
        return value and value / (placement.count(rank) if shared else 1)

    stages = []
    for index in range(len(placement)):
        names = ("forward", "backward_input", "backward_weight", "backward", "activations")
        f, i, w, b, size = (figure(name, index) for name in names)
        transfer, held, bandwidth = (
            figure(name, index, shared=False) for name in ("transfer", "held", "offload_bandwidth")
        )
        seconds = {"F": f, "I": i, "W": w, "B": i + w if b is None else b}
        stages.append(Stage(seconds, transfer, size, held * size, size / (bandwidth or math.nan)))
    return stages


def peak(row, stages):
    level = highest = 0
    for stage, kind, _ in row:
        size, held = stages[stage].activations, stages[stage].held
        level += {"F": size, "RELOAD": size, "I": held - size, "W": -held}.get(kind, 0)
        level -= size if kind in ("B", "WAIT_OFFLOAD") else 0
        highest = max(highest, level)
    assert abs(level) < 1e-9
    return highest


def play(rows, stages, placement):
    """Each rank's computations with their starts and finishes, or None if they deadlock."""
    done, times = {}, [[] for _ in rows]
    free, link_free, position = ([0] * len(rows) for _ in range(3))

    def arrival(stage, kind, microbatch):
        if kind == "WAIT_OFFLOAD":
            return done[stage, "OFFLOAD", microbatch]
        source = {"F": stage - 1, "I": stage + 1, "B": stage + 1}.get(kind, -1)
        time = 0
        if 0 <= source < len(stages):
            time = done.get((source, kind.replace("I", "B"), microbatch), math.inf)
            time += stages[source].transfer if placement[source] != placement[stage] else 0
        return max(time, done.get((stage, "RELOAD", microbatch), 0) if kind in ("I", "B") else 0)

    while True:
        before = list(position)
        for rank, row in enumerate(rows):
            for stage, kind, microbatch in row[position[rank] :]:
                start = max(free[rank], arrival(stage, kind, microbatch))
                if start == math.inf:
                    break
                position[rank] += 1
                free[rank] = start + stages[stage].seconds.get(kind, 0)
                if kind in ("OFFLOAD", "RELOAD"):
                    link_free[rank] = max(link_free[rank], start) + stages[stage].copy
                    done[stage, kind, microbatch] = link_free[rank]
                elif kind in stages[stage].seconds:
                    done[stage, kind.replace("I", "B"), microbatch] = free[rank]
                    times[rank].append((f"{stage}{kind}{microbatch}", start, free[rank]))
        if position == before:
            return times if position == list(map(len, rows)) else None


def scores(times):
    return {
        "makespan": max(row[-1][2] for row in times),
        "span": max(row[-1][2] - row[0][1] for row in times),
    }


def runs_with_blocking_transfers(programs):
    """A send and its receive happen only when each is the next thing that its rank does."""
    left = [list(program) for program in programs]
    while any(left):
        fronts = {row[0] for row in left if row}
        ready = {action for action in fronts if not action[1].startswith(("SEND", "RECV"))}
        for stage, kind, microbatch in fronts:
            step, receive = PEERS.get(kind, (0, None))
            if (stage + step, receive, microbatch) in fronts:
                ready |= {(stage, kind, microbatch), (stage + step, receive, microbatch)}
        if not ready:
            return False
        left = [row[1:] if row and row[0] in ready else row for row in left]
    return True


def runs_with_queues(programs, placement, detail):
    """A rank has one queue, or with a `detail` of 1 one for each peer, or of 2 two for each."""
    left, queues, arrived = [list(program) for program in programs], {}, set()
    steps = {"SEND_F": 1, "RECV_B": 1, "SEND_B": -1, "RECV_F": -1}
    while True:
        before = sum(map(len, [*left, *queues.values()])), sum(map(len, left))
        for rank, row in enumerate(left):
            while row:
                stage, kind, microbatch = row[0]
                receive = stage, "RECV_F" if kind == "F" else "RECV_B", microbatch
                if kind in steps:
                    key = (rank, placement[stage + steps[kind]], kind[:4])[: detail + 1]
                    queues.setdefault(key, []).append(row[0])
                elif receive in programs[rank] and receive not in arrived:
                    break
                row.pop(0)
        heads = {queue[0]: queue for queue in queues.values() if queue}
        for (stage, kind, microbatch), queue in heads.items():
            step, kind = PEERS.get(kind, (0, None))
            if (receive := (stage + step, kind, microbatch)) in heads:
                queue.pop(0)
                arrived.add(heads[receive].pop(0))
        if before == (sum(map(len, [*left, *queues.values()])), sum(map(len, left))):
            return before == (0, 0)


def programs_of(schedule, costs=None, training=True):
    return [
        parse(" ".join(map(str, schedule.program(rank, costs, training=training))))
        for rank in range(schedule.ranks)
    ]


def verify(schedule, costs):
    """Holds the simulator against `play`, and returns its report."""
    rows, report = rows_of(schedule), pipeline.simulate(schedule, costs)
    assert schedule_of(rows).placement == schedule.placement  # which runs the checker
    stages = stages_for(costs, schedule.placement)
    times = play(rows, stages, schedule.placement)
    for rank, row in enumerate(times):
        found = report.times(rank)[: len(row)]
        assert [str(action) for action, _, _ in found] == [action for action, _, _ in row]
        assert all(math.isclose(a[2], b[2], abs_tol=1e-9) for a, b in zip(found, row, strict=True))
    assert {"makespan": report.makespan, "span": report.span} == pytest.approx(scores(times))
    assert report.peak_memory == pytest.approx([peak(row, stages) for row in rows])
    assert runs_with_blocking_transfers(programs_of(schedule, costs))
    return report


def orders(own_stages, microbatches, in_order):
    """Every row that keeps the rank's own dependencies. `in_order` keeps the microbatches so."""
    chain = [(s, "F") for s in own_stages] + [(s, "B") for s in reversed(own_stages)]

    def extend(row, steps, waiting):
        if min(steps) == len(chain) and not waiting:
            yield row
        for m, step in enumerate(steps):
            if step == len(chain) or (in_order and m and steps[m - 1] == step):
                continue
            (stage, kind), after = chain[step], [*steps[:m], step + 1, *steps[m + 1 :]]
            yield from extend([*row, (stage, kind, m)], after, waiting)
            if kind == "B":
                yield from extend([*row, (stage, "I", m)], after, [*waiting, (stage, "W", m)])
        for at, action in enumerate(waiting):
            if not (in_order and any(other[0] == action[0] for other in waiting[:at])):
                yield from extend([*row, action], steps, waiting[:at] + waiting[at + 1 :])

    return extend([], [0] * microbatches, [])


def best_by_enumeration(placement, microbatches, costs, memory, in_order):
    stages = stages_for(costs, placement)
    choices = [
        [
            row
            for row in orders(
                [s for s, r in enumerate(placement) if r == rank], microbatches, in_order
            )
            if peak(row, stages) <= memory + 1e-9
        ]
        for rank in range(max(placement) + 1)
    ]
    played = (play(rows, stages, placement) for rows in itertools.product(*choices))
    found = [scores(times) for times in played if times]
    return {name: min(each[name] for each in found) for name in ("makespan", "span")}


def random_costs(random, ranks, **more):
    """Even or uneven, with ties and zeros, and with backwards that gain or lose by splitting."""

    def figure(low, high):
        def draw():
            return round(random.uniform(low, high), random.choice([0, 1, 3]))

        return [draw() for _ in range(ranks)] if random.random() < 0.6 else draw()

    return pipeline.Costs(
        figure(0.3, 3),
        figure(0.3, 3),
        figure(0, 3),
        figure(0, 1) if random.random() < 0.7 else 0,
        figure(0, 1) if random.random() < 0.7 else figure(1, 2),
        backward=figure(1, 4) if random.random() < 0.3 else None,
        **more,
    )

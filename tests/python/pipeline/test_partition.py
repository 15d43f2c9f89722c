"""`partition`, against every cut, every choice of recomputed layers and every order."""

import itertools
import math
import random
import re

import pytest

import tilewright as tw
from pipeline.schedule_oracle import best_by_enumeration, rows_of, schedule_of
from tilewright import pipeline

NAMES = (
    "forward",
    "input",
    "weight",
    "backward",
    "size",
    "held",
    "resident",
    "checkpoint",
    "temporary",
)


def random_layers(generator, count):
    def layer():
        values = {
            name: round(generator.uniform(0.2, 3), generator.choice([0, 2])) + 0.1 for name in NAMES
        }
        values["backward"] = (values["input"] + values["weight"]) * generator.choice([0.8, 1])
        values["held"] = generator.choice([0.5, 1, 1.5])
        values["checkpoint"] *= generator.choice([0.05, 1])
        return values | {"transfer": generator.choice([0, 0.4])}

    return [layer() for _ in range(count)]


def partition(layers, ranks, microbatches, memory, **options):
    def column(name):
        return [each[name] for each in layers]

    costs = pipeline.Costs(
        *map(column, ("forward", "input", "weight", "transfer", "held")),
        backward=column("backward"),
        activations=column("size"),
        resident=column("resident"),
    )
    options |= {name: column(name) for name in ("checkpoint", "temporary")}
    return pipeline.partition(ranks, microbatches, costs, memory, **options)


def stage_costs(layers, starts, recomputed):
    """By the rules of docs/pipelines.md."""
    rows = []
    for start, end in itertools.pairwise([*starts, len(layers)]):
        own = []
        for at, layer in enumerate(layers[start:end], start):
            layer = layer | {"kept": layer["held"] * layer["size"]}
            if at in recomputed:
                layer |= {
                    name: layer[name] + layer["forward"] for name in ("input", "weight", "backward")
                }
                layer["temporary"] += layer["size"] - layer["checkpoint"]
                layer["kept"] = layer["checkpoint"] + max(layer["kept"] - layer["size"], 0)
                layer["size"] = layer["checkpoint"]
            own.append(layer)
        row = {name: sum(each[name] for each in own) for name in own[0]}
        row["resident"] += max(each["temporary"] for each in own)
        row["transfer"] = layers[(end if end < len(layers) else start) - 1]["transfer"]
        rows.append(
            row | ({} if start else {"input": 0, "weight": row["backward"], "kept": row["size"]})
        )
    return pipeline.Costs(
        *([row[name] for row in rows] for name in ("forward", "input", "weight", "transfer")),
        [row["kept"] / row["size"] for row in rows],
        backward=[row["backward"] for row in rows],
        activations=[row["size"] for row in rows],
        resident=[row["resident"] for row in rows],
    )


def all_cuts(layers, ranks):
    useful = [at for at, each in enumerate(layers) if each["checkpoint"] < each["size"]]
    for later in itertools.combinations(range(1, len(layers)), ranks - 1):
        for chosen in itertools.product([False, True], repeat=len(useful)):
            yield stage_costs(layers, [0, *later], set(itertools.compress(useful, chosen)))


def least_cap(layers, ranks):
    with pytest.raises(tw.ScheduleError, match="memory is 0, which no cut fits") as refusal:
        partition(layers, ranks, 2, 0)
    return float(re.search(r"; (\S+) on every rank", str(refusal.value))[1])


def checked_makespan(found, layers, memory):
    """By costs that are worked out here, and of a schedule that the checker has seen."""
    costs = stage_costs(layers, found.starts, found.recomputed)
    for name, value in found.costs.to_dict().items():
        assert value == pytest.approx(getattr(costs, name))
    report = pipeline.simulate(schedule_of(rows_of(found.schedule)), costs)
    assert max(report.peak_memory) <= memory * (1 + 1e-9)
    assert found.lower_bound <= report.makespan * (1 + 1e-9)
    return report.makespan


SLOW = [
    pytest.param(*each, seed, marks=pytest.mark.slow)
    for each in ((2, 3), (3, 2))
    for seed in (0, 1)
]


@pytest.mark.parametrize(
    ("ranks", "microbatches", "seed"), [*((2, 2, n) for n in range(24)), *SLOW]
)
def test_tiny_cases_equal_exhaustive_enumeration(ranks, microbatches, seed):
    generator = random.Random(seed)
    layers = random_layers(generator, 4)
    memory = least_cap(layers, ranks) * generator.choice([1, 1.05, 1.3, 5])
    best = math.inf
    for costs in all_cuts(layers, ranks):
        # The oracle has one cap and no resident memory, so each rank's room becomes its unit.
        rooms = [memory - each for each in costs.resident]
        if all(size <= room + 1e-9 for size, room in zip(costs.activations, rooms, strict=True)):
            sizes = [size / room for size, room in zip(costs.activations, rooms, strict=True)]
            scaled = costs.replace(activations=sizes, resident=0)
            found = best_by_enumeration(list(range(ranks)), microbatches, scaled, 1, in_order=True)
            best = min(best, found["makespan"])
    found = partition(layers, ranks, microbatches, memory)
    assert checked_makespan(found, layers, memory) == pytest.approx(best)
    assert found.lower_bound == pytest.approx(best)


@pytest.mark.parametrize("seed", range(4))
def test_with_too_many_cuts_to_try_the_bound_holds_and_the_result_is_near_the_best(seed):
    generator = random.Random(seed)
    layers = [each | {"checkpoint": 0.05} for each in random_layers(generator, 10)]
    memory = least_cap(layers, 2) * generator.choice([1, 1.2, 1.5])
    found = partition(layers, 2, 2, memory)
    best = makespan = checked_makespan(found, layers, memory)
    for costs in all_cuts(layers, 2):
        work = [2 * (f + b) for f, b in zip(costs.forward, costs.backward, strict=True)]
        if (
            max(work) < best
            and max(map(sum, zip(costs.resident, costs.activations, strict=True))) <= memory
        ):
            plan = pipeline.search(2, 2, costs, memory)
            best = min(best, pipeline.simulate(plan, costs).makespan)
    assert found.lower_bound <= best * (1 + 1e-9) and makespan <= 1.1 * best


@pytest.mark.parametrize("seed", range(8))
def test_a_reproducible_schedule_sums_weight_gradients_in_order(seed):
    generator = random.Random(seed)
    layers, ranks = random_layers(generator, 12), generator.randint(2, 4)
    memory = least_cap(layers, ranks) * generator.choice([1.2, 2, 5])
    microbatches = generator.choice([3, 9])
    found = partition(layers, ranks, microbatches, memory, reproducible=True)
    checked_makespan(found, layers, memory)
    for row in rows_of(found.schedule):
        for kinds in ("WB", "IB"):
            assert [m for _, kind, m in row if kind in kinds] == list(range(microbatches))


def test_a_heavy_head_gets_a_short_stage_and_each_rank_its_own_cap():
    times = [1] * 12 + [4]
    costs = pipeline.Costs(times, times, times)
    found = pipeline.partition(4, 16, costs)
    assert (found.starts, found.recomputed) == ([0, 4, 8, 12], [])
    assert repr(found) == "Partition(starts=[0, 4, 8, 12], recomputed=[])"
    assert pipeline.partition(2, 4, costs.replace(resident=10), [25, 1000]).starts == [0, 2]
    assert pipeline.partition(1, 3, costs).starts == [0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"costs": pipeline.Costs()}, "must list a number for each layer"),
        ({"ranks": 4}, "3 layers are too few for 4 ranks"),
        ({"ranks": 0}, "ranks is 0"),
        ({"costs": pipeline.Costs([1] * 513)}, "513 layers; the limit is 512"),
        ({"costs": pipeline.Costs([1] * 3, [1] * 2)}, "backward_input is a list of 2.* each layer"),
        ({"costs": pipeline.Costs([1] * 3, offload_bandwidth=1)}, "plans no offloads"),
        ({"checkpoint": [1, 1]}, "checkpoint is a list of 2"),
        ({"checkpoint": -1}, "checkpoint is -1"),
        ({"temporary": math.nan}, "temporary is nan"),
        ({"memory": math.nan}, "memory is nan"),
        ({"memory": [1, 2, 3]}, "memory is a list of 3"),
        ({"memory": "1GiB"}, "the costs do not count bytes"),
        ({"memory": 1.5}, "no cut fits; 2 on every rank would do"),
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises(tw.ScheduleError, match=cause):
        pipeline.partition(
            **{"ranks": 2, "microbatches": 4, "costs": pipeline.Costs([1] * 3)} | arguments
        )

"""The checker accepts what can run, and says why the rest cannot."""

import random

import pytest

import tilewright as tw
from pipeline.schedule_oracle import (
    PEERS,
    play,
    programs_of,
    rows_of,
    runs_with_blocking_transfers,
    runs_with_queues,
    schedule_of,
    stages_for,
    verify,
)
from tilewright import pipeline


def refusal(text):
    with pytest.raises(tw.ScheduleError) as caught:
        pipeline.Schedule([row.split() for row in text.split("/")])
    return str(caught.value)


SECOND = "1RECV_F0 1F0 1B0 1SEND_B0"

FAULTS = {
    "0F0 0F0 0B0": "row 1, column 2: 0F0 repeats 0F0 (row 1, column 1)",
    "0B0 0F0": "row 1, column 1: 0B0 needs 0F0 before it",
    "0F0 0W0 0I0": "row 1, column 2: 0W0 needs 0I0 before it",
    "0F0 0B0 0W0": "row 1, column 3: 0W0 follows 0B0",
    "0F0 0I0 0B0": "row 1, column 3: 0B0 follows 0I0",
    "0F0": "row 1, column 1: 0F0 has no backward, so its memory is never freed",
    "0F0 0I0": "row 1, column 2: 0I0 has no weight gradient",
    "0F0 0B0 0F7 0B7": "row 1, column 3: 0F7 is there, but 0F1 is missing",
    "0F1 0B1": "row 1, column 1: 0F1 is there, but 0F0 is missing",
    "0F0 0B0 0F1 0B1 / 1F0 1B0": "1F1 is missing from rank 1",
    "0F0 0B0 / 2F0 2B0": "row 2, column 1: 2F0 is there, but no rank has stage 1",
    "0F0 / 0B0": "row 2, column 1: 0B0 is on rank 1, but stage 0 is on rank 0",
    "0F0 0B0 /": "rank 1 has no actions",
    "0UNSHARD": "row 1, column 1: 0UNSHARD is there, but no F, I, W or B is",
    "0F0 0B0 / 1UNSHARD": "1F0 is missing from rank 1",
    "0F1xyz": "row 1, column 1: '0F1xyz' has 'xyz' after the action",
    "0F0 0X0": "row 1, column 2: '0X0' has an unknown kind",
    "F0": "is not an action",
    "0F": "needs a microbatch",
    "0F-1": "needs a microbatch",
    "0RESHARD3": "takes none",
    "0F99999999999999999999": "has a microbatch past the limit",
    "32768F0": "has a stage past the limit",
    "30000F8000000": "the limits are 32768 stages and a product of 8388608",
    "0F0 0SEND_F0 0B0": "0SEND_F0 has no stage on another rank to pair with",
    f"0SEND_F0 0F0 0RECV_B0 0B0 / {SECOND}": "0SEND_F0 needs 0F0 before it",
    f"0F0 0SEND_F0 0B0 0RECV_B0 / {SECOND}": "0B0 needs 0RECV_B0 before it",
    f"0F0 0RECV_B0 0B0 / {SECOND}": "0F0 is never sent on",
    "0F0 0OFFLOAD0 0WAIT_OFFLOAD0 0B0": "0B0 needs 0RELOAD0 before it",
    "0F0 0OFFLOAD0 0RELOAD0 0B0": "0RELOAD0 needs 0WAIT_OFFLOAD0 before it",
    "0F0 0I0 0OFFLOAD0 0W0": "0OFFLOAD0 must come before its I or B",
}


@pytest.mark.parametrize("rows", FAULTS)
def test_a_fault_has_a_place_and_a_cause(rows):
    assert FAULTS[rows] in refusal(rows)


def test_a_deadlock_is_explained_as_its_cycle():
    assert refusal("0F0 0B0 0F1 0B1 / 1F1 1B1 1F0 1B0").splitlines() == [
        "deadlock, with this cycle of waits:",
        "  rank 0: 0B0 (row 1, column 2) needs 1B0 on rank 1",
        "  rank 1: 1B0 (row 2, column 4) is queued behind 1F1",
        "  rank 1: 1F1 (row 2, column 1) needs 0F1 on rank 0",
        "  rank 0: 0F1 (row 1, column 3) is queued behind 0B0",
    ]


def test_two_ranks_that_both_send_first():
    """pytorch/pytorch#172668: with its receives delayed, this hangs only between machines."""
    text = refusal(
        "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B0 0B0 0RECV_B1 0B1 /"
        "1RECV_F0 1F0 1B0 1SEND_B0 1RECV_F1 1F1 1B1 1SEND_B1"
    )
    assert text.startswith("deadlock")
    assert "0SEND_F1 (row 1, column 4) blocks until 1RECV_F1 on rank 1" in text
    assert "1SEND_B0 (row 2, column 4) blocks until 0RECV_B0 on rank 0" in text


def test_swapped_receives():
    """PyTorch runs this, and gives wrong gradients."""
    assert "row 2, column 1: 1RECV_F1 would get what 0SEND_F0 sends" in refusal(
        "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B0 0B0 0RECV_B1 0B1 /"
        "1RECV_F1 1RECV_F0 1F0 1B0 1SEND_B0 1F1 1B1 1SEND_B1"
    )


# What PyTorch 2.16 writes for two ranks with defer_pp_recv=True, without its actions for FSDP.
DEFERRED_INTERLEAVED = """
    0F0 0SEND_F0 0F1 2RECV_F0 0SEND_F1 2F0 2RECV_F1 2SEND_F0 2F1 2SEND_F1 2RECV_B0 2B0
    2WAIT_SEND_F0 2SEND_B0 2RECV_B1 2B1 2WAIT_SEND_F1 2SEND_B1 0RECV_B0 0B0 0WAIT_SEND_F0
    0RECV_B1 0B1 0WAIT_SEND_F1 2WAIT_SEND_B0 2WAIT_SEND_B1 /
    1RECV_F0 1F0 1SEND_F0 1RECV_F1 1F1 1SEND_F1 3RECV_F0 3F0 3B0 3SEND_B0 3RECV_F1 3F1 3B1
    3SEND_B1 1RECV_B0 1B0 1WAIT_SEND_F0 1SEND_B0 1RECV_B1 1B1 1WAIT_SEND_F1 1SEND_B1
    3WAIT_SEND_B0 3WAIT_SEND_B1 1WAIT_SEND_B0 1WAIT_SEND_B1"""
DEFERRED_ZBV = """
    0F0 0SEND_F0 0F1 0SEND_F1 0F2 3RECV_F0 0SEND_F2 3F0 3I0 3RECV_F1 3SEND_B0 3W0 3F1 3I1
    3SEND_B1 3W1 0RECV_B0 0I0 0WAIT_SEND_F0 0W0 3RECV_F2 3F2 3I2 3SEND_B2 3W2 0RECV_B1 0I1
    0WAIT_SEND_F1 0W1 0RECV_B2 0I2 0WAIT_SEND_F2 0W2 3WAIT_SEND_B0 3WAIT_SEND_B1 3WAIT_SEND_B2 /
    1RECV_F0 1F0 2F0 2SEND_F0 1RECV_F1 1F1 2F1 2SEND_F1 2RECV_B0 2I0 2WAIT_SEND_F0 2W0 1RECV_F2
    1F2 1I0 1SEND_B0 1W0 2F2 2SEND_F2 2RECV_B1 2I1 2WAIT_SEND_F1 2W1 1I1 1SEND_B1 2RECV_B2 2I2
    2WAIT_SEND_F2 1I2 1SEND_B2 1W1 2W2 1W2 1WAIT_SEND_B0 1WAIT_SEND_B1 1WAIT_SEND_B2"""


def test_pytorch_s_deferred_receives_survive_only_with_a_queue_for_each_direction():
    assert refusal(DEFERRED_INTERLEAVED).splitlines()[-3:] == [
        "That is if transfers block, or share a queue (NCCL with one communicator). It",
        "  deadlocks with a queue for each pair of ranks (NCCL with a communicator for each)",
        "  survives a queue for each direction (gloo, or NCCL with a communicator for each)",
    ]


def test_pytorch_s_deferred_receives_swap_messages_in_a_v():
    text = refusal(DEFERRED_ZBV)
    assert "2RECV_B0 would get what 0SEND_F2 sends" in text and "on every transport" in text


def test_waiting_for_a_send_blocks_on_every_transport():
    text = refusal(
        "0F0 0SEND_F0 0F1 0SEND_F1 0WAIT_SEND_F1 0RECV_B0 0B0 0RECV_B1 0B1 /"
        "1RECV_F0 1F0 1B0 1SEND_B0 1WAIT_SEND_B0 1RECV_F1 1F1 1B1 1SEND_B1"
    )
    assert text.count("deadlocks with") == 2


def test_the_verdicts_on_transports_are_those_of_running_the_queues():
    generator, seen = random.Random(0), set()
    for _ in range(1500):
        named = pipeline.build(
            generator.choice(["1f1b", "interleaved"]), 3, generator.randint(2, 4)
        )
        rows = programs_of(named)
        for row in generator.choices(rows, k=3):
            at = generator.randrange(len(row))
            if row[at][1] not in ("F", "B"):
                row.insert(max(at + generator.randint(-4, 4), 0), row.pop(at))
        try:
            schedule_of(rows)
        except tw.ScheduleError as error:
            if str(error).startswith("deadlock"):
                found = tuple("survives" in line for line in str(error).splitlines()[-3:])
                assert found == tuple(runs_with_queues(rows, named.placement, n) for n in range(3))
                seen.add(found)
    assert seen >= {(False, True, True), (False, False, True)}


def keeps_own_order(rows):
    """Whether each action comes after those on its rank that it needs."""
    needs = {"I": "F", "B": "F", "W": "I", "SEND_F": "F", "SEND_B": "I", "F": "RECV_F"}
    for row in rows:
        places = {(s, "I" if k == "B" else k, m): at for at, (s, k, m) in enumerate(row)}
        for (stage, kind, microbatch), at in places.items():
            for needed in (needs.get(kind), "RECV_B" if kind == "I" else None):
                if places.get((stage, needed, microbatch), -1) > at:
                    return False
    return True


@pytest.mark.parametrize("transfers", [False, True])
@pytest.mark.parametrize("name", ["1f1b", "zb-h1", "interleaved", "zb-v"])
def test_shuffled_schedules_are_accepted_just_if_they_run(name, transfers):
    generator, verdicts = random.Random(name), set()
    for _ in range(150):
        named = pipeline.build(name, generator.randint(2, 3), generator.randint(1, 4))
        rows = programs_of(named) if transfers else rows_of(named)
        for row in generator.choices(rows, k=generator.randint(1, 2)):
            at = generator.randrange(len(row))
            row.insert(max(at + generator.randint(-3, 3), 0), row.pop(at))
        stages = stages_for(pipeline.Costs(), named.placement)
        runs = bool(keeps_own_order(rows) and play(rows, stages, named.placement))
        runs = runs and runs_with_blocking_transfers(rows)
        verdicts.add(runs)
        if runs:
            verify(schedule_of(rows), pipeline.Costs())
        else:
            with pytest.raises(tw.ScheduleError):
                schedule_of(rows)
    assert verdicts == {False, True}


@pytest.mark.parametrize("transfers", [False, True])
def test_no_action_can_be_dropped_or_repeated(transfers):
    named = pipeline.build("zb-v", 2, 3)
    rows = programs_of(named) if transfers else rows_of(named)
    assert {kind for row in rows for _, kind, _ in row} >= (set(PEERS) if transfers else {"W"})
    for rank, row in enumerate(rows):
        for at in range(len(row)):
            for changed in (row[:at] + row[at + 1 :], row[: at + 1] + row[at:]):
                with pytest.raises(tw.ScheduleError, match=r"row \d+, column \d+"):
                    schedule_of([*rows[:rank], changed, *rows[rank + 1 :]])

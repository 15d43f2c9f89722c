"""Schedule files: the stored format, the ways that people save it, and PyTorch's reading of it."""

import json
import os
import random
import re
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules

import tilewright as tw
from pipeline.ranks import on_ranks
from pipeline.schedule_oracle import programs_of, rows_of
from pipeline.split_models import Unsplit, close, perceptron, samples
from support.paths import TESTS
from tilewright import pipeline

# Users have files like these, so every release must read them. Add to them; never edit one.
STORED = TESTS / "schedules"

CLEAN = "0F0,0F1,(0F2;0B0)OVERLAP_F_B,0B1,0B2\n1F0,1I0,1W0,1F1,1B1,1F2,1B2\n"


@pytest.fixture
def read(tmp_path):
    def read(contents):
        path = tmp_path / "plan.csv"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return pipeline.read_csv(path)

    return read


@pytest.mark.parametrize(
    ("name", "placement", "makespan", "peaks"),
    [
        ("computations.csv", [0, 1, 1, 0], 14.75, [18, 20]),
        ("transfers.csv", [0, 1], 14.5, [20, 16]),
        ("offloads.csv", [0, 1], 19.5, [21, 17]),
    ],
)
def test_stored_files_keep_their_meaning(name, placement, makespan, peaks):
    schedule = pipeline.read_csv(STORED / name)
    costs = pipeline.Costs(**json.loads((STORED / "costs.json").read_text()))
    report = pipeline.simulate(schedule, costs)
    assert (schedule.placement, report.makespan, report.peak_memory) == (placement, makespan, peaks)
    lines = (STORED / name).read_text().splitlines()
    assert schedule.csv().splitlines() == [line.strip(",") for line in lines if line[0] != "#"]


@pytest.mark.parametrize("name", pipeline.NAMES)
def test_a_saved_schedule_reads_back(name, tmp_path):
    schedule, path = pipeline.build(name, 3, 7), tmp_path / "plan.csv"
    schedule.to_csv(path)
    assert pipeline.read_csv(str(path)) == schedule
    schedule.to_csv(str(path), transfers=True)
    lowered = pipeline.read_csv(path)
    written = [[each for each in row if "WAIT" not in each[1]] for row in rows_of(lowered)]
    assert written == programs_of(lowered) == programs_of(schedule)
    assert pipeline.simulate(lowered).makespan == pipeline.simulate(schedule).makespan


def cells(change, separator=","):
    return "".join(separator.join(map(change, row.split(","))) + "\n" for row in CLEAN.split())


VARIANTS = {
    **{
        encoding: CLEAN.replace("\n", "\r\n").encode(encoding)
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "Excel's Unicode text": ("\ufeff" + cells(str, "\t")).encode("utf-16-be"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "semicolons": cells(str, ";"),
    "quotes and semicolons": "sep=;\n" + cells('"{}"'.format, ";"),
    "spaces": cells(' " {} "\t'.format),
    "spaces in cells": CLEAN.replace("0F1", "0 F 1").replace(";", " ; "),
    "no-break spaces": cells("\u00a0{}".format).encode("cp1252"),
    "curly quotes": cells("\u201c{}\u201d".format),
    "lower case": CLEAN.lower(),
    "empty cells and lines": "\n" + cells("{},".format) + ',,,\n"",""\n \n',
    "no last newline": CLEAN.rstrip(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them(read, variant):
    assert read(VARIANTS[variant]).csv() == CLEAN


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "the schedule has no actions"),
        ("\n# note\n0F0,,0B0\n\n1F0;;;1X0", "row 5, column 4: '1X0' has an unknown kind"),
        ("0F0\t\t0F0", r"row 1, column 3: 0F0 repeats 0F0 \(row 1, column 1\)"),
        ("rank 0,0F0,0B0", "row 1, column 1: 'rank 0' is not an action"),
        ("0F0 0B0", "row 1, column 1: .* a cell holds one"),
        ('0F0,"0B0', "row 1, column 2: .* has a quote that does not close"),
        ("(0F0;0B0)", "row 1, column 1: .* is not an overlap"),
        ("(0F0;0SEND_F0)OVERLAP_F_B", "overlaps something other than"),
        ("0F0,0B0".encode("utf-16")[:-1], "UTF-16 but ends in the middle of a character"),
        (b"PK\x03\x04...", "a workbook or an archive, not text; save it as CSV"),
    ],
)
def test_anything_else_names_its_place_and_cause(read, contents, message):
    with pytest.raises(tw.ScheduleError, match=f"plan.csv: .*{message}"):
        read(contents)


def test_damaged_files_give_short_errors_without_terminal_controls(read):
    generator, refused = random.Random(0), 0
    originals = [path.read_bytes() for path in sorted(STORED.glob("*.csv"))]
    for _ in range(1000):
        contents = bytearray(generator.choice([*originals, VARIANTS["utf-16"]]))
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(contents))
            filler = generator.choice([b"", b"9" * 500, b"\x1b[2J", generator.randbytes(2)])
            contents[at : at + generator.randint(0, 5)] = filler
        try:
            read(bytes(contents))
        except tw.ScheduleError as error:
            refused += 1
            assert len(str(error)) < 1000 and not re.search(r"[\0-\t\v-\x1f\x7f-\x9f]", str(error))
    assert refused > 500


def test_files_that_cannot_be_read(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.csv"):
        pipeline.read_csv(tmp_path / "absent.csv")
    with pytest.raises(IsADirectoryError):
        pipeline.read_csv(tmp_path)
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(tw.ScheduleError, match="larger than the limit of 1024 MiB"):
        pipeline.read_csv(tmp_path / "huge.csv")


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "plan.csv", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_text(CLEAN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"plan\.csv"):
            pipeline.build("1f1b", 8, 64).to_csv(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == CLEAN and os.listdir(tmp_path) == ["plan.csv"]


def pytorch_stages(plan, modules):
    stages = [
        pipelining.PipelineStage(modules[index], index, plan.stages, torch.device("cpu"))
        for index in plan.stages_of(dist.get_rank())
    ]
    for stage in stages:
        stage._get_init_p2p_neighbors_ops = list  # 2.10 would send to itself in a V
    return stages


# Older releases refuse the waits that newer ones demand.
FORMS = ["compute_only", *["compute_comms"] * hasattr(schedules, "WAIT_REDUCE_GRAD")]


@pytest.mark.parametrize("form", FORMS)
@on_ranks(2)
def test_pytorch_trains_with_our_files(form):
    for name in pipeline.NAMES:
        plan = pipeline.build(name, 2, 4)
        modules, (x, y) = perceptron(plan.stages), samples(8)
        unsplit, own = Unsplit(modules), plan.stages_of(dist.get_rank())
        loss = torch.nn.functional.mse_loss
        runtime = schedules._PipelineScheduleRuntime(pytorch_stages(plan, modules), 4, loss_fn=loss)
        with tempfile.NamedTemporaryFile() as file:
            plan.to_csv(file.name, transfers=form == "compute_comms")
            runtime._load_csv(file.name, format=form)
        runtime.step(*[x][: 0 in own], target=y)
        unsplit.step(x, target=y)
        for index in own:
            close(
                *([w.grad for w in each[index].parameters()] for each in (modules, unsplit.model))
            )


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("interleaved", pipelining.ScheduleInterleaved1F1B),
        ("zb-v", pipelining.ScheduleZBVZeroBubble),
        ("dualpipe-v", pipelining.ScheduleDualPipeV),
    ],
)
@on_ranks(4)
def test_pytorch_s_files_hold_our_schedules(name, theirs):
    for microbatches in (8, 10, 12):
        plan = pipeline.build(name, 4, microbatches)
        schedule = theirs(pytorch_stages(plan, perceptron(8)), microbatches, loss_fn=torch.dist)
        with tempfile.NamedTemporaryFile() as file:
            schedule._dump_csv(file.name, format="compute_only")
            assert pipeline.read_csv(file.name) == plan
            schedule._dump_csv(file.name, format="compute_comms")
            assert pipeline.read_csv(file.name).actions(1) == plan.actions(1)

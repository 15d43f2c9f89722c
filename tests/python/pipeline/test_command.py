"""`tilewright pipeline`."""

import csv
import json
import pathlib
import re
import shlex
import shutil
from xml.etree import ElementTree

import pytest

from support.paths import DOCS, TESTS
from tilewright import _cli, pipeline

STORED = TESTS / "schedules"
DEADLOCK = "0F0,0B0,0F1,0B1\n1F1,1B1,1F0,1B0\n"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Returns the output, or for a `status` other than 0 the errors too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    pipeline.build("zb-h1", 2, 4).to_csv("plan.csv")

    def run(line, status=0):
        try:
            code = _cli.main(["pipeline", *shlex.split(line)])
        except SystemExit as stop:
            code = stop.code
        output, errors = capsys.readouterr()
        assert (code, bool(errors)) == (status, status != 0), errors
        return output + errors

    return run


def text(path):
    return pathlib.Path(path).read_text("utf-8")


def test_the_manual_s_commands_print_what_it_shows(command):
    page = text(DOCS / "pipelines.md")
    examples = re.findall(r"```console\n\$ tilewright pipeline (.*?)\n(.*?)```", page, re.DOTALL)
    pathlib.Path("stuck.csv").write_text(DEADLOCK)
    assert {line.split()[0] for line, _ in examples} == {
        "show",
        "compare",
        "search",
        "partition",
        "check",
    }
    for line, output in examples:
        assert command(line, status=int("stuck" in line)) == output


def test_the_manual_s_picture_is_current(command):
    (line,) = re.findall(
        r"tilewright pipeline (.*--svg \S*pipeline.svg)", text(DOCS / "pipelines.md")
    )
    command(line)
    assert text("pipeline.svg") == text(DOCS / "images" / "pipeline.svg")


def test_a_partition_s_figures_give_its_schedule_s(command):
    layers = {"forward": [1, 1, 1, 1, 1, 4], "activations": "1MiB", "resident": "1KiB"}
    pathlib.Path("layers.json").write_text(json.dumps(layers))
    request = "partition -p 2 -m 4 --costs layers.json --memory 2.5MiB --checkpoint 64KiB"
    found = json.loads(command(f"{request} --temporary 1KiB --csv cut.csv --json"))
    assert len(found["starts"]) == 2 and found["recomputed"]
    assert found["lower_bound"] <= found["makespan"] and max(found["peak_memory"]) <= 2.5 * 2**20
    report = pipeline.simulate(pipeline.read_csv("cut.csv"), pipeline.Costs(**found["costs"]))
    assert report.makespan == found["makespan"]


def test_every_output(command):
    shown = command("show zb-v -p 2 -m 4 --forward 1,2 --json a --csv b --svg c --trace d")
    schedule = pipeline.build("zb-v", 2, 4)
    report = pipeline.simulate(schedule, pipeline.Costs([1, 2]))
    figures = json.loads(text("a"))
    for name in ("makespan", "bubble", "span", "span_bubble", "spans", "busy", "peak_memory"):
        assert figures[name] == getattr(report, name)
    assert figures["critical_path"] == list(map(str, report.critical_path))
    assert (text("b"), text("c"), text("d")) == (schedule.csv(), report.svg(), report.trace())
    assert shown.startswith("zb-v: 2 ranks, 4 stages, 4 microbatches")
    assert command("show b --forward 1,2 --csv") == schedule.csv()


def test_colours_change_no_text(command, monkeypatch):
    plain = command("show zb-v -p 4 -m 8")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = command("show zb-v -p 4 -m 8")
    assert "\x1b[1;34mF0==" in coloured and re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain


def test_search_takes_costs_from_a_file_and_from_options(command):
    shutil.copy(STORED / "costs.json", ".")
    line = "search -p 2 -m 3 --costs costs.json --transfer 1 --memory 21 --objective span --json"
    figures = json.loads(command(line + " --csv found.csv"))
    costs = pipeline.Costs(**json.loads(text("costs.json"))).replace(transfer=1)
    expected = pipeline.search(2, 3, costs, 21, objective="span")
    assert pipeline.read_csv("found.csv") == expected
    assert (figures["objective"], figures["lower_bound"]) == ("span", expected.lower_bound)


def test_compare_ranks_the_schedules_and_marks_those_that_fit(command):
    rows = json.loads(command("compare -p 4 -m 8 --memory 3 --json --csv table --svg best"))
    assert sorted(row["name"] for row in rows) == sorted([*pipeline.NAMES, "search", "search"])
    assert [row["makespan"] for row in rows] == sorted(row["makespan"] for row in rows)
    assert {row["name"] for row in rows if row["fits"]} == {"search", "v-half", "v-min"}
    table = csv.DictReader(text("table").splitlines())
    assert [float(row["makespan"]) for row in table] == [row["makespan"] for row in rows]
    assert "search: 4 ranks" in text("best")


def test_compare_takes_its_counts_from_a_file(command):
    rows = json.loads(command("compare --json plan.csv 1f1b"))
    assert [(row["name"], row["makespan"]) for row in rows] == [("plan.csv", 9), ("1f1b", 10)]


def test_costs_for_each_stage_choose_the_chunks(command):
    costs = pipeline.Costs([1, 2, 3, 4], per_stage=True)
    pathlib.Path("costs.json").write_text(json.dumps(costs.to_dict()))
    rows = json.loads(command("compare -p 2 -m 3 --memory 2 --costs costs.json --json"))
    assert [row["stages"] for row in rows] == [4] * 6
    assert json.loads(command("search -p 2 -m 3 --costs costs.json --json"))["stages"] == 4


def test_check_gives_its_verdict_as_json_too(command):
    pathlib.Path("stuck.csv").write_text(DEADLOCK)
    assert json.loads(command("check --json plan.csv"))["ok"] is True
    assert "cannot deadlock" in command(f"check {shlex.quote(str(STORED / 'offloads.csv'))}")
    command("check stuck.csv --json verdict", status=1)
    verdict = json.loads(text("verdict"))
    assert verdict["ok"] is False and "cycle of waits" in verdict["error"]


def test_a_file_s_name_stays_text(command):
    name = "=[bold]<&>\x1b[2J.csv"
    shutil.copy("plan.csv", name)
    quoted = shlex.quote(name)
    shown = command(f"compare {quoted} --csv table --svg picture") + command(f"check {quoted}")
    assert "\x1b" not in shown and "[bold]" in shown
    assert text("table").splitlines()[1][0] != "="
    assert ElementTree.parse("picture").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show 1f1b", "give --ranks and --microbatches"),
        ("show", "give one schedule, not 0"),
        ("show 2f2b", "no schedule named '2f2b'"),
        ("show 1f1b -p 0 -m 4", "ranks is 0"),
        ("show 1f1b -p 2 -m 4 --transfer nan", "transfer is nan"),
        ("show 1f1b -p 2 -m 4 --json --csv", "two outputs would go to standard output"),
        ("show 1f1b -p 2 -m 4 --json a --svg ./a", "two outputs would go to"),
        ("show 1f1b -p 2 -m 4 --svg absent/a.svg", "No such file or directory"),
        ("show 1f1b -p 2 -m 4 --costs plan.csv", "is not JSON"),
        ("show 1f1b -p 2 -m 4 --costs unknown.json", "has 'fwd'; the costs are forward"),
        ("show 1f1b -p 2 -m 4 --costs words.json", "forward is 'slow'; it must be a number"),
        ("search -p 2 -m 4 --memory 0.5", "the least that would do is 1"),
        ("search -p 2 -m 4 --json plan.csv", "--json would overwrite 'plan.csv'"),
        ("search -p 2 -m 4 --costs words.json --json words.json", "would overwrite"),
        ("compare --csv plan.csv 1f1b -p 2 -m 4", "--csv would overwrite 'plan.csv'"),
        ("check absent.csv", "No such file or directory: 'absent.csv'"),
        ("check plan.csv -m 8", "--microbatches is 8, but 'plan.csv' has 4"),
        ("check plan.csv --memory 1.5", "rank 0 peaks at 2, above the cap of 1.5"),
        ("check plan.csv --memory 1GiB", "the costs do not count bytes"),
        ("check plan.csv --activations 1KiB --memory 1.5KiB,1024", "2048, above the cap of 1536"),
        ("search -p 2 -m 4 --resident lots", 'resident is "lots"'),
        ("check plan.csv --memory nan", "memory is nan"),
    ],
)
def test_mistakes_are_one_line_and_change_no_file(command, tmp_path, line, message):
    pathlib.Path("unknown.json").write_text('{"fwd": 1}')
    pathlib.Path("words.json").write_text('{"forward": "slow"}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (error,) = command(line, status=1).splitlines()
    assert message in error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

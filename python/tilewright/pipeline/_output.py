"""What `tilewright pipeline` prints and writes."""

import argparse
import csv
import dataclasses
import io
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilewright._core.pipeline import Partition, Report, Schedule, replace_file
from tilewright._errors import ScheduleError

_COLOURS = {"F": "blue", "I": "yellow", "W": "green", "B": "magenta", "O": "red", "R": "cyan"}
_TASK = re.compile(r"[FIWBORfiwb][\d=]*")
_COLUMNS = ("name", "stages", "makespan", "bubble", "span", "span_bubble", "peak_memory", "fits")
_MAX_LISTED = 16


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    schedule: Schedule
    report: Report
    objective: str | None = None  # set if the schedule came from a search
    partition: Partition | None = None  # set if that search chose the cut too

    @property
    def lower_bound(self) -> float | None:
        return (self.partition or self.schedule).lower_bound

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"name": self.name}
        for name in ("ranks", "stages", "microbatches", "placement", "offloads"):
            figures[name] = getattr(self.schedule, name)
        for name in ("makespan", "bubble", "span", "span_bubble", "spans", "busy", "peak_memory"):
            figures[name] = getattr(self.report, name)
        figures["critical_path"] = [str(action) for action in self.report.critical_path]
        if self.objective:
            figures |= {"objective": self.objective, "lower_bound": self.lower_bound}
        if cut := self.partition:
            figures |= {"starts": cut.starts, "recomputed": cut.recomputed}
            figures["costs"] = cut.costs.to_dict()
        return figures


def as_json(value: object) -> str:
    return json.dumps(value) + "\n"


def write(outputs: Sequence[tuple[str | None, Callable[[], str]]]) -> bool:
    """Writes the outputs that have a path. Returns whether standard output is still free."""
    paths = [path if path == "-" else os.path.realpath(path) for path, _ in outputs if path]
    for path in paths:
        if paths.count(path) > 1:
            place = "standard output" if path == "-" else repr(path)
            raise ScheduleError(f"two outputs would go to {place}; give each its own file")
    for path, text in [(path, make()) for path, make in outputs if path is not None]:
        if path == "-":
            sys.stdout.write(text)
        else:
            replace_file(path, text)
    return "-" not in paths


def _write_result(result: Result, options: argparse.Namespace, **extra: object) -> bool:
    return write(
        [
            (options.json, lambda: as_json(extra | result.figures())),
            (options.csv, result.schedule.csv),
            (options.svg, result.report.svg),
            (options.trace, result.report.trace),
        ]
    )


def printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _listed(items: Sequence[object]) -> str:
    shown = [f"{item:.6g}" if isinstance(item, float) else str(item) for item in items]
    if len(shown) > _MAX_LISTED:
        shown[_MAX_LISTED // 2 : -_MAX_LISTED // 2] = ["..."]
    return " ".join(shown)


def _coloured(line: str) -> Text:
    text = Text(line)
    if row := re.match(r"rank \d+(?: link)? +(\S+)", line):
        for task in _TASK.finditer(line, *row.span(1)):
            letter = task[0][0]
            style = f"{'bold ' if letter.isupper() else ''}{_COLOURS[letter.upper()]}"
            text.stylize(style, *task.span())
    return text


def present(result: Result, options: argparse.Namespace, console: Console) -> None:
    if not _write_result(result, options):
        return
    schedule, report = result.schedule, result.report
    *picture, _makespan = report.timeline(console.width).splitlines()
    for line in picture:
        console.print(_coloured(line) if console.is_terminal else line, soft_wrap=True)
    facts = {
        "makespan": f"{report.makespan:.6g}, bubble {report.bubble:.2%}",
        "longest span": f"{report.span:.6g}, bubble {report.span_bubble:.2%}",
        "peak memory": _listed(report.peak_memory),
        "critical path": _listed(report.critical_path),
    }
    if schedule.stages > schedule.ranks:
        facts["stages' ranks"] = _listed(schedule.placement)
    if result.partition:
        facts["first layers"] = " ".join(map(str, result.partition.starts))
        facts["recomputed"] = " ".join(map(str, result.partition.recomputed)) or "none"
    if result.objective and (bound := result.lower_bound) is not None:
        score = getattr(report, result.objective)
        verdict = f"at most {1 - bound / score:.2%} is left to gain" if score > bound else "optimal"
        facts["lower bound"] = f"{bound:.6g} on the {result.objective}: {verdict}"
    console.print()
    for name, value in facts.items():
        console.print(Text.assemble((f"{name:15}", "bold"), value), soft_wrap=True)


def present_verdict(result: Result, options: argparse.Namespace, console: Console) -> None:
    if _write_result(result, options, ok=True):
        schedule = result.schedule
        console.print(
            f"{printable(result.name)} is complete and cannot deadlock. Ranks {schedule.ranks}, "
            f"stages {schedule.stages}, microbatches {schedule.microbatches}, "
            f"peak memory {_listed(result.report.peak_memory)}.",
            soft_wrap=True,
        )


def _table_row(result: Result, fits: bool) -> dict[str, Any]:
    row = result.figures() | {"peak_memory": max(result.report.peak_memory), "fits": fits}
    return {column: row[column] for column in _COLUMNS}


def _as_csv(rows: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        # A spreadsheet would take some file names for formulas.
        name = printable(row["name"])
        writer.writerow(row | {"name": f"./{name}" if name[0] in "=+-@" else name})
    return text.getvalue()


def present_comparison(
    results: Sequence[tuple[Result, bool]], options: argparse.Namespace, console: Console
) -> None:
    """Each of `results` is paired with whether it fits the memory cap."""
    ranked = sorted(results, key=lambda entry: getattr(entry[0].report, options.objective))
    best = next((result for result, fits in ranked if fits), ranked[0][0])
    rows = [_table_row(*entry) for entry in ranked]
    outputs = [
        (options.json, lambda: as_json([r.figures() | {"fits": fits} for r, fits in ranked])),
        (options.csv, lambda: _as_csv(rows)),
        (options.svg, best.report.svg),
        (options.trace, best.report.trace),
    ]
    if not write(outputs):
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("schedule", overflow="fold")
    for title in ("stages", "makespan", "bubble", "span", "span bubble", "peak memory"):
        table.add_column(title, justify="right", overflow="fold")
    for row in rows:
        table.add_row(
            Text(printable(row["name"])),
            str(row["stages"]),
            f"{row['makespan']:.6g}",
            f"{row['bubble']:.2%}",
            f"{row['span']:.6g}",
            f"{row['span_bubble']:.2%}",
            f"{'' if row['fits'] else 'over: '}{row['peak_memory']:.4g}",
            style=None if row["fits"] else "dim",
        )
    console.print(table)

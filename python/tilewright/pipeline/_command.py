"""`tilewright pipeline`: its arguments, and what each subcommand does with them."""

import argparse
import functools
import json
import os
import pathlib
from collections.abc import Callable
from typing import Any

from rich.console import Console

from tilewright._core.pipeline import (
    NAMES,
    Costs,
    Schedule,
    build,
    memory_cap,
    partition,
    read_csv,
    search,
    simulate,
)
from tilewright._errors import ScheduleError
from tilewright.pipeline import _output
from tilewright.pipeline._output import Result

_COSTS = {
    "forward": "time of a forward (default 1)",
    "backward_input": "time of an input gradient (default 0.5)",
    "backward_weight": "time of a weight gradient (default 0.5)",
    "backward": "time of both gradients in one pass (default: their sum)",
    "transfer": "time from a sender's finish to the receiver's start (default 0)",
    "held": "share of the activations that stays between the two gradients (default 1)",
    "activations": "memory of one microbatch (default 1)",
    "resident": "memory that is always in use (default 0)",
    "buffers": "memory in use all through the step for each microbatch (default 0)",
    "offload_bandwidth": "memory that can be copied in a unit of time (default: no offloading)",
}
_SIZES = ("activations", "resident", "buffers", "offload_bandwidth")


def _figures(text: str, *, are_sizes: bool) -> float | str | list[float | str]:
    """One number, or several with commas. A size such as 1MiB is left for the library to read."""
    figures: list[float | str] = []
    for part in text.split(","):
        try:
            figures.append(float(part))
        except ValueError:
            if not are_sizes:
                message = f"{text!r} is neither a number nor a list such as 1,1.5,1"
                raise argparse.ArgumentTypeError(message) from None
            figures.append(_output.printable(part))
    return figures if len(figures) > 1 else figures[0]


def _costs(options: argparse.Namespace) -> Costs:
    costs = Costs() if options.costs is None else _read_costs(options.costs)
    given = {name: getattr(options, name) for name in _COSTS}
    return costs.replace(**{name: value for name, value in given.items() if value is not None})


def _read_costs(path: str) -> Costs:
    try:
        fields = json.loads(pathlib.Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ScheduleError(f"{path!r} is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ScheduleError(f'{path!r} must hold an object, such as {{"forward": 2}}')
    costs = Costs()
    for name, value in fields.items():
        if name not in costs.to_dict():
            raise ScheduleError(f"{path!r} has {name!r}; the costs are {', '.join(_COSTS)}")
        try:
            costs = costs.replace(**{name: value})
        except TypeError:
            needed = "a number or a list of numbers" if name in _COSTS else "true or false"
            raise ScheduleError(f"{path!r}: {name} is {value!r}; it must be {needed}") from None
    return costs


def _is_file(source: str) -> bool:
    return source not in NAMES and (os.path.isfile(source) or "." in source or os.sep in source)


def _counts(options: argparse.Namespace) -> tuple[int, int]:
    if options.ranks is None or options.microbatches is None:
        raise ScheduleError("give --ranks and --microbatches")
    return options.ranks, options.microbatches


def _chunks(options: argparse.Namespace, costs: Costs) -> int | None:
    """The stages on each rank: `--chunks`, or else the number that per-stage costs imply."""
    lists = [value for value in costs.to_dict().values() if isinstance(value, tuple)]
    if options.chunks is None and costs.per_stage and lists and (options.ranks or 0) > 0:
        return max(len(lists[0]) // int(options.ranks), 1)
    chunks: int | None = options.chunks
    return chunks


def _read(path: str, options: argparse.Namespace) -> Schedule:
    """Reads a schedule, and checks it against `--ranks` and `--microbatches` if they are given."""
    schedule = read_csv(path)
    for name in ("ranks", "microbatches"):
        actual, wanted = getattr(schedule, name), getattr(options, name)
        if wanted not in (None, actual):
            raise ScheduleError(f"--{name} is {wanted}, but {path!r} has {actual}")
    return schedule


def _load(source: str, options: argparse.Namespace, costs: Costs, chunks: int | None) -> Result:
    if _is_file(source):
        schedule = _read(source, options)
        return Result(source, schedule, simulate(schedule, costs))
    build(source, 1, 1)  # reports a wrong name before any missing counts
    schedule = build(source, *_counts(options), chunks=chunks)
    return Result(schedule.name, schedule, simulate(schedule, costs))


def _searched(options: argparse.Namespace, costs: Costs, chunks: int) -> Result:
    schedule = search(*_counts(options), costs, options.memory, chunks, options.objective)
    return Result("search", schedule, simulate(schedule, costs), options.objective)


def _excess(result: Result, options: argparse.Namespace, costs: Costs) -> str | None:
    """Says which rank exceeds `--memory`, if any does."""
    ranks = result.schedule.ranks
    memory = float("inf") if options.memory is None else memory_cap(options.memory, costs)
    caps = memory if isinstance(memory, list) else [memory] * ranks
    if len(caps) != ranks or not all(cap >= 0 for cap in caps):
        raise ScheduleError(f"memory is {memory}; give a number from 0 up, or {ranks} of them")
    for rank, (peak, cap) in enumerate(zip(result.report.peak_memory, caps, strict=True)):
        if peak > cap * (1 + 1e-12):
            return f"rank {rank} peaks at {peak:.12g}, above the cap of {cap:.12g}"
    return None


def _only_source(options: argparse.Namespace) -> str:
    if len(options.sources) != 1:
        raise ScheduleError(f"give one schedule, not {len(options.sources)}")
    return str(options.sources[0])


def _show(options: argparse.Namespace, console: Console) -> None:
    source, costs = _only_source(options), _costs(options)
    chunks = _chunks(options, costs) if source == "interleaved" else options.chunks
    result = _load(source, options, costs, chunks)
    _output.present(result, options, console)


def _search(options: argparse.Namespace, console: Console) -> None:
    costs = _costs(options)
    chunks = _chunks(options, costs)
    _output.present(_searched(options, costs, 1 if chunks is None else chunks), options, console)


def _partition(options: argparse.Namespace, console: Console) -> None:
    found = partition(
        *_counts(options),
        _costs(options),
        options.memory,
        checkpoint=options.checkpoint,
        temporary=options.temporary,
    )
    report = simulate(found.schedule, found.costs)
    _output.present(Result("search", found.schedule, report, "makespan", found), options, console)


def _compare(options: argparse.Namespace, console: Console) -> None:
    costs = _costs(options)
    if files := list(filter(_is_file, options.sources)):
        first = _read(files[0], options)
        options.ranks, options.microbatches = first.ranks, first.microbatches
    chunks = _chunks(options, costs)
    # Per-stage costs apply only to schedules with the same number of stages.
    only = chunks if costs.per_stage else None
    names = [
        name for name in NAMES if name == "interleaved" or only in (None, build(name, 1, 1).stages)
    ]
    results = [
        _load(source, options, costs, chunks if source == "interleaved" else None)
        for source in options.sources or names
    ]
    fits = [_excess(result, options, costs) is None for result in results]
    if options.memory is not None and not options.sources:
        for each in [only] if only else sorted({1, chunks or 2}):
            results.append(_searched(options, costs, each))
            fits.append(True)
    _output.present_comparison(list(zip(results, fits, strict=True)), options, console)


def _check(options: argparse.Namespace, console: Console) -> None:
    path, costs = _only_source(options), _costs(options)
    try:
        schedule = _read(path, options)
        if costs.offload_bandwidth is None:  # neither the verdict nor the peak depends on it
            costs = costs.replace(offload_bandwidth=1e100)
        result = Result(path, schedule, simulate(schedule, costs))
        if excess := _excess(result, options, costs):
            raise ScheduleError(excess)
    except ScheduleError as error:
        verdict = _output.as_json({"ok": False, "error": str(error)})
        _output.write([(options.json, lambda: verdict)])
        raise
    _output.present_verdict(result, options, console)


def _is_input(path: str, options: argparse.Namespace) -> bool:
    """Whether `path` is an input of this command, or any other valid schedule file."""
    if not os.path.isfile(path):
        return False
    named = [options.costs, *filter(_is_file, getattr(options, "sources", ()))]
    if any(each and os.path.exists(each) and os.path.samefile(each, path) for each in named):
        return True
    try:
        read_csv(path)
    except (ScheduleError, OSError):
        return False
    return True


def _run(
    command: Callable[[argparse.Namespace, Console], None],
    options: argparse.Namespace,
    console: Console,
) -> int:
    # An output option's file is optional, so `check --json plan.csv` is parsed as if the schedule
    # were the JSON file. Such a path is moved back to the sources.
    for option in ("json", "csv", "svg", "trace"):
        path = getattr(options, option)
        if path in (None, "-"):
            continue
        is_source = path in NAMES or (option != "csv" and path.lower().endswith(".csv"))
        if is_source and "sources" in options:
            options.sources.insert(0, path)
            setattr(options, option, "-")
        elif (option != "csv" or command is _compare) and _is_input(path, options):
            raise ScheduleError(f"--{option} would overwrite {path!r}; name another file, or -")
    command(options, console)
    return 0


def _add_options(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("-p", "--ranks", type=int, metavar="N", help="processes in the pipeline")
    parser.add_argument("-m", "--microbatches", type=int, metavar="N", help="in one step")
    sizes = functools.partial(_figures, are_sizes=True)
    if name not in ("check", "partition"):
        parser.add_argument("--chunks", type=int, metavar="N", help="stages on each rank")
    if name != "show":
        parser.add_argument("--memory", type=sizes, metavar="X", help="cap on each rank's peak")
    if name in ("search", "compare"):
        parser.add_argument(
            "--objective",
            choices=("makespan", "span"),
            default="makespan",
            help="the time to minimise",
        )

    unit = "layer" if name == "partition" else "rank"
    costs = parser.add_argument_group(
        "costs",
        f"For one microbatch and one {unit}: a number, or one for each {unit}, as in 1,1.5,1. "
        "Memory, here and in --memory, may also be a size such as 1MiB.",
    )
    costs.add_argument("--costs", metavar="FILE", help="JSON with any of the costs below")
    for cost, meaning in _COSTS.items():
        parse = functools.partial(_figures, are_sizes=cost in _SIZES)
        costs.add_argument(f"--{cost.replace('_', '-')}", type=parse, metavar="X", help=meaning)
    if name == "partition":
        meaning = "memory that a layer keeps if it is recomputed (default: none is recomputed)"
        costs.add_argument("--checkpoint", type=sizes, metavar="X", help=meaning)
        meaning = "memory that a layer's passes need only as they run (default 0)"
        costs.add_argument("--temporary", type=sizes, default=0.0, metavar="X", help=meaning)

    outputs = parser.add_argument_group("output", "To the file, or without one to standard output.")
    best = " of the best that fits" if name == "compare" else ""
    optional_file: dict[str, Any] = {"nargs": "?", "const": "-", "metavar": "FILE"}
    for option, meaning in (
        ("--json", "the figures"),
        ("--csv", "the table" if name == "compare" else "the schedule, in PyTorch's grammar"),
        ("--svg", f"a picture{best}, with the memory curves"),
        ("--trace", f"a trace{best}, for Perfetto"),
    ):
        outputs.add_argument(option, help=meaning, **optional_file)


def add_subcommands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    sources = f"a CSV file, or one of {', '.join(NAMES)}"
    for name, command, summary, source in (
        ("show", _show, "draw a schedule, with its times and its memory", sources),
        ("compare", _compare, "tabulate schedules, by default all that have names", sources),
        ("search", _search, "find the best schedule under a memory cap", None),
        ("partition", _partition, "cut layers into stages, and find their schedule", None),
        ("check", _check, "prove a schedule right and free of deadlock", "a CSV file"),
    ):
        child = commands.add_parser(name, help=summary, description=summary)
        child.set_defaults(run=functools.partial(_run, command))
        if source:
            child.add_argument("sources", nargs="*", metavar="SCHEDULE", help=source)
        _add_options(child, name)

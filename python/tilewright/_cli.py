"""The `tilewright` command."""

import argparse
import ctypes.util
import importlib.metadata
import importlib.util
import os
import pathlib
import sys
from collections.abc import Callable, Sequence

from rich.console import Console
from rich.text import Text

import tilewright
from tilewright import _core, _demo
from tilewright._errors import Error
from tilewright.pipeline import _command as _pipeline


def _target() -> str:
    return f"{_core.cpu_target()} (this processor runs {', '.join(_core.cpu_targets())})"


def _cache() -> str:
    return _core.cache_folder() or "none, so each process compiles again; set TILEWRIGHT_CACHE_DIR"


def _nvrtc() -> str:
    """Finds any NVRTC, even without a driver. A launch picks the version that suits the driver."""
    packages = importlib.util.find_spec("nvidia")
    toolkits = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    places = [(root, "*/lib") for root in (packages and packages.submodule_search_locations) or ()]
    places += [(root, "lib*") for root in toolkits if root]
    for root, folder in places:
        if found := sorted(pathlib.Path(root).glob(f"{folder}/libnvrtc.so.*")):
            return str(found[0])
    return ctypes.util.find_library("nvrtc") or "not found; only kernels on a GPU need it"


def _pytorch() -> str:
    if importlib.util.find_spec("torch") is None:
        return f"not installed, so kernels run on NumPy alone. For operators: {_demo.GET_PYTORCH}"
    try:
        return importlib.metadata.version("torch")  # far quicker than importing it
    except importlib.metadata.PackageNotFoundError:
        return "installed, version unknown"


def _info(console: Console) -> int:
    facts: dict[str, Callable[[], object]] = {
        "version": lambda: tilewright.__version__,
        "target": _target,
        "compiler": _core.compiler,
        "threads": _core.thread_count,
        "cache": _cache,
        "GPU": _core.gpus,
        "NVRTC": _nvrtc,
        "PyTorch": _pytorch,
    }
    for name, find in facts.items():
        try:
            value = Text(str(find()))
        except Error as error:
            value = Text(str(error), "red")
        console.print(Text.assemble((f"{name:10}", "bold"), value), soft_wrap=True)
    return 0


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="tilewright", description=tilewright.__doc__)
    root.add_argument("--version", action="version", version=tilewright.__version__)
    commands = root.add_subparsers(title="commands", metavar="COMMAND")
    for name, run, summary in (
        ("info", _info, "show the target, compiler, threads, cache, GPU, its driver and NVRTC"),
        ("demo", _demo.run, "compile, check and time some kernels, and train two small models"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=lambda _options, console, run=run: run(console))
    summary = "show, compare, search and check pipeline schedules"
    _pipeline.add_subcommands(commands.add_parser("pipeline", help=summary, description=summary))
    return root


def main(arguments: Sequence[str] | None = None) -> int:
    root = parser()
    options = root.parse_args(arguments)
    if "run" not in options:
        root.print_help()
        return 2
    try:
        status: int = options.run(options, Console(markup=False, highlight=False, emoji=False))
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, ImportError, OSError) as error:
        root.exit(1, f"tilewright: {error}\n")
    except KeyboardInterrupt:
        return 130
    return status

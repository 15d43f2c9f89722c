"""Builds Tilewright offline, and runs on a real GPU all that CI can only emulate."""

import argparse
import contextlib
import hashlib
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence

from rich.console import Console
from rich.table import Table

ROOT = pathlib.Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/gpu-check"
SITE = FOLDER / "site"
LIMIT = 450  # seconds for one step, or for the build and `smoke` together
TEST_LIMIT = 120  # seconds for one test
GRACE = 15  # seconds for a step that is stopped to report what has failed so far
CORES = os.cpu_count() or 1
WORKERS = min(CORES, 8)  # each has a CUDA context of its own
BENCHMARKS = sorted(ROOT.glob("benchmarks/gpu_*.py"))
OPERATORS = "tests/python/ops/test_gpu.py"

Command = list[str]

# An editable install would come before the build that is to be checked.
SITECUSTOMIZE = """import sys
sys.meta_path[:] = [f for f in sys.meta_path if "tilewright" not in type(f).__module__]
"""


class CannotRunError(Exception):
    pass


def python(*words: object) -> Command:
    return [sys.executable, *map(str, words)]


def pytest(*words: object) -> Command:
    """Prints a line for each test. One that hangs in the driver is ended with its process."""
    options = "-v", "-p", "no:cacheprovider", "--tb=short", "--continue-on-collection-errors"
    limit = f"--timeout={TEST_LIMIT}", "--timeout-method=thread"
    return python("-m", "pytest", *options, *limit, "-m", "gpu", *words)


def digest_of(*names: str) -> str:
    """Of contents, since the times of files that were copied from another machine mean nothing."""
    digest = hashlib.sha256(f"{sys.executable} {sys.version}".encode())
    for name in names:
        for path in sorted([ROOT / name, *(ROOT / name).rglob("*")]):
            if path.is_file() and path.suffix not in (".pyc", ".so"):
                digest.update(f"{path} {path.stat().st_size}".encode() + path.read_bytes())
    return digest.hexdigest()


def compiled_sources() -> str:
    return digest_of(
        "CMakeLists.txt", "pyproject.toml", "cmake", "include", "src", "python/bindings"
    )


def all_sources() -> str:
    return compiled_sources() + digest_of("python/tilewright")


def has_stamp(folder: pathlib.Path, sources: str) -> bool:
    return (folder / "stamp").exists() and (folder / "stamp").read_text() == sources


def build() -> list[Command]:
    shutil.rmtree(SITE, ignore_errors=True)
    SITE.mkdir(parents=True)
    (SITE / "sitecustomize.py").write_text(SITECUSTOMIZE)
    objects = FOLDER / "cmake"
    if not has_stamp(objects, sources := compiled_sources()):
        shutil.rmtree(objects, ignore_errors=True)
        objects.mkdir()
        (objects / "stamp").write_text(sources)
    offline = "--no-build-isolation", "--no-deps", "--no-index"
    places = f"--target={SITE}", f"--config-settings=build-dir={objects}"
    install = "-m", "pip", "install", "--verbose", "--disable-pip-version-check"
    return [python(*install, *offline, *places, ROOT)]


def tests(*options: str) -> list[Command]:
    """A worker that dies is replaced, so the tests after it still run."""
    return [pytest("-n", WORKERS, "--dist=worksteal", *options)]


def programs(count: int = 40, workers: int = WORKERS) -> list[Command]:
    return [
        python("-m", "random_programs", "--back-ends=cuda", f"--first={first}", f"--count={count}")
        for first in range(1000, 1000 + count * workers, count)
    ]


def sanitized(tool: str, command: Command) -> Command:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    name = "compute-sanitizer"
    program = shutil.which(name, path=f"{os.environ['PATH']}:{toolkit}/bin") or name
    # From PyTorch's cache of memory, or without padding, a stray access would land in another
    # tensor unseen.
    start = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, f"--tool={tool}"]
    start += ["--padding=4096"] if tool == "memcheck" else []
    start += ["--error-exitcode=1", "--report-api-errors=no"]
    return [*start, "--kernel-name", "kernel_substring=tilewright_", *command]


def memcheck(*options: str) -> list[Command]:
    """Every operator, and proof that a write just past one of PyTorch's tensors would be found."""
    planted = python("-c", "from ops.test_gpu import overrun; overrun()")
    must_report = ["sh", "-c", '"$@" 2>&1 | grep "Invalid __global__ write"', "sh"]
    return [
        sanitized("memcheck", pytest(OPERATORS, *options)),
        [*must_report, *sanitized("memcheck", planted)],
    ]


def sanitizer() -> list[Command]:
    commands = memcheck()
    for i, tool in enumerate(("racecheck", "synccheck", "memcheck")):
        commands.append(sanitized(tool, pytest("-k", "cuda and not graph", f"--shard={i}/12")))
        if tool != "memcheck":
            commands.append(sanitized(tool, pytest(OPERATORS)))
    return commands


def smoke() -> list[Command]:
    """A little of every other step, all at once."""
    return [
        *tests("-p", "support.smoke"),
        *programs(count=5, workers=1),
        *memcheck("-k", "float32"),
        *(python("-c", f"import benchmarks.{path.stem}") for path in BENCHMARKS),
    ]


def benchmark(module: str) -> Callable[[], list[Command]]:
    return lambda: [python("-c", f"from benchmarks.{module} import main; main()")]


STEPS = {step.__name__: step for step in (build, smoke, tests, programs, sanitizer)} | {
    path.stem.replace("gpu_", "bench-"): benchmark(path.stem) for path in BENCHMARKS
}


def environment() -> dict[str, str]:
    folders = (SITE, ROOT, ROOT / "examples", ROOT / "tests/python")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "PYTHONUNBUFFERED": "1",
        "TILEWRIGHT_CACHE_DIR": str(FOLDER / "kernels"),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES),
        "OMP_WAIT_POLICY": "passive",
    }


def require_gpu(sources: str) -> None:
    if not has_stamp(SITE, sources):
        raise CannotRunError("the step 'build' has not succeeded")
    probe = "import torch; from tilewright import _core; print(_core.gpus()); torch.cuda.init()"
    options = {"env": environment(), "capture_output": True, "text": True, "timeout": TEST_LIMIT}
    found = subprocess.run(python("-c", probe), **options)
    if found.returncode != 0:
        raise CannotRunError(f"no GPU for PyTorch: {last_line(found.stderr)[:60]}")
    print(found.stdout, end="", flush=True)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


class Part:
    """One command of a step. Its output goes to a log, and to the terminal a line at a time."""

    def __init__(self, name: str, command: Command) -> None:
        self.last_words = ""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        self.process = subprocess.Popen(
            command, cwd=ROOT, env=environment(), start_new_session=True, **pipes
        )
        self._reader = threading.Thread(target=self._relay, args=[name], daemon=True)
        self._reader.start()

    def _relay(self, name: str) -> None:
        with self.process.stdout as lines, (FOLDER / f"{name}.log").open("w", buffering=1) as log:
            for line in lines:
                log.write(line)
                if words := line.rstrip():
                    self.last_words = words
                    print(f"[{name}] {words}\n", end="", flush=True)

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def end(self) -> None:
        self.send(signal.SIGKILL)
        self.process.wait()
        self._reader.join(GRACE)


def all_end_within(seconds: float, parts: list[Part]) -> bool:
    deadline = time.monotonic() + seconds
    with contextlib.suppress(subprocess.TimeoutExpired):
        for part in parts:
            part.process.wait(deadline - time.monotonic())
        return True
    return False


def run_together(name: str, commands: list[Command], spent: float = 0) -> tuple[str, str]:
    """The result, and the last words of the first command that failed, or else of the first."""
    parts: list[Part] = []
    try:
        for i, command in enumerate(commands, 1):
            parts.append(Part(f"{name}-{i}", command))
        in_time = all_end_within(LIMIT - spent, parts)
        failed = [part.process.poll() != 0 for part in parts]
        if not in_time:
            for part in parts:
                part.send(signal.SIGINT)  # on which pytest prints its failures
            all_end_within(GRACE, parts)
    finally:
        for part in parts:
            part.end()
    result = "TIMED OUT" if not in_time else "FAILED" if any(failed) else "passed"
    shown = failed.index(True) if any(failed) else 0
    place = f"part {shown + 1} of {len(parts)}: " if len(parts) > 1 else ""
    return result, place + parts[shown].last_words


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("steps", nargs="*", help=", ".join(STEPS))
    names = parser.parse_args(arguments).steps or [name for name in STEPS if name != "smoke"]
    if unknown := set(names) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}; choose from {', '.join(STEPS)}")
    sources = all_sources()
    if "build" in names or not has_stamp(SITE, sources):
        names = ["build", *(name for name in names if name != "build")]

    table, results = Table("step", "result", "seconds", "last words"), []
    began = time.monotonic()
    for name in names:
        print(f"\n## {name}\n", flush=True)
        start = time.monotonic()
        try:
            if name != "build":
                require_gpu(sources)
            spent = time.monotonic() - began if names == ["build", "smoke"] else 0
            result, words = run_together(name, STEPS[name](), spent)
        except (CannotRunError, subprocess.TimeoutExpired) as reason:
            result, words = "NOT RUN", str(reason)
        if name == "build" and result == "passed" and (SITE / "tilewright").exists():
            (SITE / "stamp").write_text(sources)
        results.append(result)
        table.add_row(name, result, f"{time.monotonic() - start:.0f}", words[:100])
    Console(markup=False, highlight=False, emoji=False).print(table)
    return int(set(results) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())

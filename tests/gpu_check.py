"""Builds Tilewright offline, and runs on a real GPU all that CI can only emulate."""

import argparse
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from rich.console import Console
from rich.table import Table

ROOT = pathlib.Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/gpu-check"
SITE = FOLDER / "site"
LIMIT = 470  # seconds for one step
CORES = os.cpu_count() or 1
WORKERS = min(CORES, 8)  # each has a CUDA context of its own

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
    return python("-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-m", "gpu", *words)


def build() -> list[Command]:
    shutil.rmtree(SITE, ignore_errors=True)
    SITE.mkdir(parents=True)
    (SITE / "sitecustomize.py").write_text(SITECUSTOMIZE)
    offline = "--no-build-isolation", "--no-deps", "--no-index"
    places = f"--target={SITE}", f"--config-settings=build-dir={FOLDER / 'cmake'}"
    return [python("-m", "pip", "install", "--disable-pip-version-check", *offline, *places, ROOT)]


def tests() -> list[Command]:
    return [pytest(f"--shard={i}/{WORKERS}") for i in range(WORKERS)]


def programs() -> list[Command]:
    count = 40
    return [
        python("-m", "random_programs", "--back-ends=cuda", f"--first={first}", f"--count={count}")
        for first in range(1000, 1000 + count * WORKERS, count)
    ]


def sanitizer() -> list[Command]:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{toolkit}/bin")
    if program is None:
        raise CannotRunError("no compute-sanitizer on the PATH, or under CUDA_HOME")
    # From PyTorch's cache of memory, a stray access would land in another tensor unseen.
    start = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, "--error-exitcode=1"]
    start += ["--report-api-errors=no", "--kernel-name", "kernel_substring=tilewright_"]
    return [
        [*start, f"--tool={tool}", *pytest("-k", "cuda", f"--shard={i}/12")]
        for i, tool in enumerate(("memcheck", "racecheck", "synccheck"))
    ]


def benchmark(module: str) -> Callable[[], list[Command]]:
    return lambda: [python("-c", f"from benchmarks.{module} import main; main()")]


STEPS = {step.__name__: step for step in (build, tests, programs, sanitizer)} | {
    path.stem.replace("gpu_", "bench-"): benchmark(path.stem)
    for path in sorted(ROOT.glob("benchmarks/gpu_*.py"))
}


def environment() -> dict[str, str]:
    folders = (SITE, ROOT, ROOT / "examples", ROOT / "tests/python")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        "PYTHONUNBUFFERED": "1",
        "TILEWRIGHT_CACHE_DIR": str(FOLDER / "kernels"),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES),
        "OMP_WAIT_POLICY": "passive",
        "TRITON_INTERPRET": "0",
    }


def require_gpu() -> None:
    if not (SITE / "tilewright").exists():
        raise CannotRunError("the step 'build' has not succeeded")
    probe = "import torch; from tilewright import _core; print(_core.gpus()); torch.cuda.init()"
    found = subprocess.run(python("-c", probe), env=environment(), capture_output=True, text=True)
    if found.returncode != 0:
        raise CannotRunError(f"no GPU for PyTorch: {last_line(found.stderr)[:60]}")
    print(found.stdout, end="", flush=True)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def run_together(name: str, commands: list[Command]) -> tuple[str, str]:
    """The result, and the last words of the first command that failed, or else of the first."""
    logs = [FOLDER / f"{name}-{i}.log" for i in range(len(commands))]
    processes = []
    deadline = time.monotonic() + LIMIT
    try:
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as output:
                options = {"stdout": output, "stderr": output, "start_new_session": True}
                processes.append(subprocess.Popen(command, cwd=ROOT, env=environment(), **options))
        failed = [process.wait(deadline - time.monotonic()) != 0 for process in processes]
        result = "FAILED" if any(failed) else "passed"
    except subprocess.TimeoutExpired:
        failed = [process.poll() != 0 for process in processes]
        result = "TIMED OUT"
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    texts = [log.read_text(errors="replace") for log in logs]
    print(*texts, sep="", end="", flush=True)
    shown = failed.index(True) if any(failed) else 0
    part = f"part {shown + 1} of {len(texts)}: " if len(texts) > 1 else ""
    return result, part + last_line(texts[shown])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("steps", nargs="*", help=", ".join(STEPS))
    names = parser.parse_args(arguments).steps or list(STEPS)
    if unknown := set(names) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}; choose from {', '.join(STEPS)}")
    if "build" not in names and not (SITE / "tilewright").exists():
        names.insert(0, "build")

    table, results = Table("step", "result", "seconds", "last words"), []
    for name in names:
        print(f"\n## {name}\n", flush=True)
        start = time.monotonic()
        try:
            if name != "build":
                require_gpu()
            result, words = run_together(name, STEPS[name]())
        except CannotRunError as reason:
            result, words = "NOT RUN", str(reason)
        results.append(result)
        table.add_row(name, result, f"{time.monotonic() - start:.0f}", words[:100])
    Console(markup=False, highlight=False, emoji=False).print(table)
    return int(set(results) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())

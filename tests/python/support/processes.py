"""Scripts that run in a process of their own, and fakes of the C++ compiler."""

import os
import shlex
import subprocess
import sys
import textwrap

from tilewright import _core

# A timeout in seconds, which only a process that hangs should reach.
PATIENCE = 300

PREAMBLE = """
import numpy as np
import tilewright as tw

@tw.kernel
def triple(x, y):
    for i in tw.tiles(x.shape[0]):
        y[i] = 3 * x[i]

def check_triple(n=1 << 21):
    x = np.arange(n, dtype=np.float32)
    y = np.empty_like(x)
    triple(x, y)
    assert np.array_equal(y, 3 * x)
"""


def start(folder, source, *, before="", launcher=(), **settings):
    """Starts `source`, which may use what PREAMBLE defines, with `settings` in its environment."""
    script = folder / "script.py"
    text = textwrap.dedent(before) + PREAMBLE + textwrap.dedent(source)
    if not script.exists() or script.read_text() != text:  # another process may be reading it
        script.write_text(text)
    return subprocess.Popen(
        [*launcher, sys.executable, "-u", script],
        env=os.environ | {name: str(value) for name, value in settings.items()},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Waits for a process and returns its output. It must succeed, with empty standard error."""
    try:
        output, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, ""), f"exit status {process.returncode}\n{errors}"
    return output


def run_script(folder, source, **options):
    return finish(start(folder, source, **options))


def program(path, commands):
    """Writes `commands` to `path` as an executable shell script."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{commands}\n")
    path.chmod(0o755)
    return path


class CountingCompiler:
    """The real compiler, behind a script that logs the arguments of each run."""

    def __init__(self, path):
        self._log = path.with_name(path.name + ".log")
        note = f'echo "$@" >> {shlex.quote(str(self._log))}'
        self.path = program(path, f'{note}\nexec {_core.compiler()} "$@"')

    @property
    def runs(self):
        return self._log.read_text().splitlines() if self._log.exists() else []

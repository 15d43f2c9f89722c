"""The manual's examples run and print what it shows, and the language reference omits no name."""

import pathlib
import re
import runpy

import pytest

import tilewright as tw

DOCS = pathlib.Path(__file__).parents[2] / "docs"
PAGES = [
    "attention-residuals.md",
    "language.md",
    "checking.md",
    "staged.md",
    "pipelines.md",
    "transducer.md",
]

# A text block that directly follows a program is its output.
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, tmp_path, capsys):
    programs, outputs = zip(*EXAMPLE.findall((DOCS / page).read_text("utf-8")), strict=True)
    (tmp_path / "example.py").write_text("\n".join(programs), "utf-8")
    runpy.run_path(str(tmp_path / "example.py"))
    assert capsys.readouterr().out.replace(f"{tmp_path}/", "") == "".join(outputs)


def test_every_operation_and_type_is_mentioned():
    code = " ".join(re.findall(r"`([^`\n]+)`", (DOCS / "language.md").read_text("utf-8")))
    names = {name for name in tw.__all__ if hasattr(tw._core, name)} | set(tw.DType.__members__)
    assert names - set(re.findall(r"\w+", code)) == set()

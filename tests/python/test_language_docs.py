"""The examples of the language reference run, and its tables leave out no name."""

import pathlib
import re
import runpy

import tilewright as tw

PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")


def test_the_examples_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert blocks
    script = tmp_path / "examples.py"
    script.write_text("\n".join(blocks), encoding="utf-8")
    runpy.run_path(str(script))


def test_every_operation_and_type_is_mentioned():
    code = " ".join(re.findall(r"`([^`\n]+)`", PAGE))
    names = {name for name in tw.__all__ if hasattr(tw._core, name)} | set(tw.DType.__members__)
    assert names - set(re.findall(r"\w+", code)) == set()

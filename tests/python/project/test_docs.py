"""The manual's examples run and print what it shows, and its links and its chart are right."""

import re
import runpy
import subprocess

import pytest

import tilewright as tw
from support.paths import DOCS, ROOT
from tilewright import _core

PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]}

# A text block that directly follows a program is its output.
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)

# test_runner_examples.py starts the page that needs several processes.
PROGRAMS = [
    path for path, text in PAGES.items() if EXAMPLE.search(text) and "torchrun --" not in text
]


@pytest.mark.parametrize("page", PROGRAMS, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    programs, outputs = zip(*EXAMPLE.findall(PAGES[page]), strict=True)
    (tmp_path / "example.py").write_text("\n".join(programs), "utf-8")
    runpy.run_path(str(tmp_path / "example.py"))
    assert capsys.readouterr().out.replace(f"{tmp_path}/", "") == "".join(outputs)


def block_of(page, language):
    (block,) = re.findall(rf"```{language}\n(.*?)```", PAGES[DOCS / page], re.DOTALL)
    return block


def test_the_c_example_runs(tmp_path, capsys, monkeypatch):
    test_the_examples_run(DOCS / "export.md", tmp_path, capsys, monkeypatch)
    (tmp_path / "main.c").write_text(block_of("export.md", "c"))
    assert subprocess.check_output(["sh", "-ec", block_of("export.md", "sh")]) == b"10 20 30\n"


def test_the_cpp_example_compiles():
    flags = ["-std=c++20", "-fsyntax-only", f"-I{ROOT / 'include'}", "-xc++", "-"]
    source = block_of("cpp.md", "cpp")
    subprocess.run([*_core.compiler().split(), *flags], input=source, text=True, check=True)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = (page.parent / name).resolve() if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\((docs/.*?)\)", PAGES[ROOT / "README.md"], re.MULTILINE)
    assert {ROOT / name for name in listed} == set(DOCS.glob("*.md"))


def test_the_chart_shows_the_current_figures():
    chart = runpy.run_path(str(ROOT / "benchmarks/chart.py"))
    assert chart["PICTURE"].read_text("utf-8") == chart["drawing"]()
    assert chart["FIT_PICTURE"].read_text("utf-8") == chart["fit_drawing"]()


def test_every_operation_and_type_is_mentioned():
    code = " ".join(re.findall(r"`([^`\n]+)`", (DOCS / "language.md").read_text("utf-8")))
    names = {name for name in tw.__all__ if hasattr(tw._core, name)} | set(tw.DType.__members__)
    assert names - set(re.findall(r"\w+", code)) == set()

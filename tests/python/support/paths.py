"""Folders of the repository."""

import pathlib

TESTS = pathlib.Path(__file__).parents[1]
ROOT = TESTS.parents[1]
DOCS = ROOT / "docs"

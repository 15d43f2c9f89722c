"""Lists the public interface. `python -m public_api`, from tests/python, pins what is new."""

import pathlib

from public_api import cpp, python

PINS = {
    pathlib.Path(__file__).with_name("python.txt"): python.declarations,
    pathlib.Path(__file__).with_name("cpp.txt"): cpp.declarations,
}

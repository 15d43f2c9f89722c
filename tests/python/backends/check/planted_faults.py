"""Kernels with a planted fault mark its line `# fault`, and a second line involved `# other`."""

import inspect
import re

import numpy as np
import pytest

import tilewright as tw


def marked_lines(kernel):
    lines, first = inspect.getsourcelines(kernel.__wrapped__)
    return [
        number
        for mark in ("fault", "other")
        for number, line in enumerate(lines, first)
        if mark in line.partition("#")[2].replace(",", " ").split()
    ]


def caught(kernel, /, *args, **options):
    """What `check` says, once it has pointed at the marked lines. Other line numbers become N."""
    with pytest.raises(tw.CheckError) as raised:
        kernel.check(*args, **options)
    message = str(raised.value)
    place = rf"^{re.escape(kernel.__wrapped__.__code__.co_filename)}:(\d+): "
    assert [int(n) for n in re.findall(place, message, re.M)] == marked_lines(kernel), message
    return re.sub(r"line \d+", "line N", message)


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape), dtype=dtype).reshape(shape)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)

"""A kernel's text with its arguments."""

import linecache
import math
from dataclasses import dataclass

import numpy as np

from random_programs import dtypes

_MARGIN = 16  # elements on each side of a tensor, where a stray store would show
_SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 6e-8, 65520, 3e9, -1e19, 255.5, 1 + 2**-8]


@dataclass(frozen=True, eq=False)
class Array:
    """A strided view of memory, which each run copies."""

    dtype: str
    memory: np.ndarray
    shape: tuple
    strides: tuple
    offset: int
    ulps: int = 0  # how far a result may be from the model's

    def view(self, memory):
        size = memory.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, memory.dtype, memory, self.offset * size, strides)

    def __str__(self):
        return f"{self.dtype} {self.shape}, strides {self.strides}"


def _random_values(rng, dtype, count, tame):
    if dtype == "bool":
        return rng.integers(0, 2, count)
    if dtype in dtypes.FLOATS:
        if tame:
            return rng.integers(-12, 13, count) / 2
        spread = rng.normal(size=count) * 10.0 ** rng.integers(-2, 4, count)
        return np.where(rng.random(count) < 0.1, rng.choice(_SPECIAL, count), spread)
    limits = np.iinfo(dtype)
    small = rng.integers(max(limits.min, -9), 10, count)
    if tame:
        return small
    anything = rng.integers(limits.min, limits.max, count, endpoint=True)
    ends = rng.choice([limits.min, limits.max], count)
    return np.choose(rng.choice(3, count, p=[0.3, 0.6, 0.1]), [small, anything, ends])


def random_array(random, dtype, shape, *, tame, written, ulps=0):
    """Tame values are small enough for sums of them to be exact."""
    order = list(range(len(shape)))
    if random.random() < 0.15:
        random.shuffle(order)
    strides, extent = [0] * len(shape), 1
    for axis in reversed(order):
        innermost = axis == order[-1]
        odd = random.random() < (0.12 if innermost else 0.35)
        step = random.choice([2, 3, -1, -2, -1 if written else 0]) if odd else 1
        strides[axis] = extent * step
        extent *= max(shape[axis] * abs(step), 1)
    behind = sum(
        -stride * max(n - 1, 0) for n, stride in zip(shape, strides, strict=True) if stride < 0
    )
    rng = np.random.default_rng(random.getrandbits(32))
    with np.errstate(all="ignore"):
        memory = dtypes.encode(_random_values(rng, dtype, extent + 2 * _MARGIN, tame), dtype)
    return Array(dtype, memory, tuple(shape), tuple(strides), _MARGIN + behind, ulps)


@dataclass
class Program:
    origin: str
    text: str
    arguments: dict  # numbers, Arrays and lists of them; an in-place call names one Array twice

    def arrays(self):
        """Each Array with a name for it."""
        return {
            array: name
            for name, argument in self.arguments.items()
            for array in (argument if isinstance(argument, list) else [argument])
            if isinstance(array, Array)
        }

    def function(self, tw):
        """The kernel as a Python function, in which `tw` is the given module."""
        file = f"<{self.origin}>"
        linecache.cache[file] = (math.inf, None, self.text.splitlines(keepends=True), file)
        names = {"tw": tw}
        exec(compile(self.text, file, "exec"), names)
        return names["kernel"]

    def call(self, kernel, as_tensor):
        """Calls `kernel` on fresh copies of the arguments, and returns the memory of each Array."""
        memory = {array: array.memory.copy() for array in self.arrays()}
        tensors = {array: as_tensor(array.view(memory[array]), array.dtype) for array in memory}

        def passed(argument):
            if isinstance(argument, list):
                return [tensors[array] for array in argument]
            return tensors[argument] if isinstance(argument, Array) else argument

        kernel(*map(passed, self.arguments.values()))
        return memory

    def __str__(self):
        lines = [f"# {self.origin}"]
        for name, argument in self.arguments.items():
            first = next(other for other, same in self.arguments.items() if same is argument)
            if isinstance(argument, list):
                argument = " and ".join(map(str, argument))
            elif isinstance(argument, Array) and first != name:
                argument = f"the same tensor as {first}"
            lines.append(f"# {name}: {argument}")
        return "\n".join([*lines, self.text])

"""Random programs that return tensors, and their gradients against finite differences.

From tests/python: python -m random_programs.gradients --first 0 --count 5000

The programs are the usual ones with all floats in float64, and with smooth functions among their
operations. The differences come from the NumPy model, which knows nothing of derivatives.
"""

import argparse
import collections
import itertools
import re
import sys
from dataclasses import dataclass
from random import Random
from unittest import mock

import numpy as np

import tilewright as tw
from random_programs import model
from random_programs.comparison import MismatchError
from random_programs.dtypes import FLOATS
from random_programs.expressions import Value
from random_programs.program import Array, Program
from random_programs.scope import TooLargeError
from random_programs.statements import Statements, _cost
from support import results

BACK_ENDS = {
    "compiled": lambda kernel, /, *args, **kwargs: kernel(*args, **kwargs),
    "checked": results.on_checker,
    "emulated": results.on_emulator,
    "cuda": results.on_gpu,
}

# The second kind is a forward that the language refuses.
_REFUSAL = re.compile(r"(\w+ cannot be differentiated|this loop is unrolled)[^;\n]*")

_STEP = 1e-6
_TOLERANCE = 1e-6
_LARGEST = 1e4  # beyond this, rounding hides a difference
_SMOOTH = [
    *("tw.tanh({})", "tw.sigmoid({})", "tw.erf({})", "tw.exp(tw.tanh({}))"),
    *("tw.exp2(tw.erf({}))", "tw.expm1(tw.tanh({}))", "tw.log1p(tw.sigmoid({}))"),
    *("tw.log(2 + tw.tanh({}))", "tw.sqrt(2 + tw.erf({}))", "({} % 1.7)"),
]


class _Smooth(Statements):
    tame = extended = True

    def any_type(self):
        return self.pick(*["float64"] * 8, "int32", "bool")

    def unary(self, shape, effort):
        if self.chance(0.3):
            return super().unary(shape, effort)
        x = self.value(shape, effort).to("float64")
        return Value(self.pick(*_SMOOTH).format(x), "float64", shape)

    def binary(self, shape, effort):
        if self.chance(0.75):
            return super().binary(shape, effort)
        if self.chance(0.6):
            return self.unary(shape, effort)
        a, b = self.value(shape, effort), self.operand(shape, 0).to("float64")
        return Value(f"({a} / (2 + tw.tanh({b})))", "float64", shape)

    def scan(self, shape, effort):
        if self.chance(0.4):
            return super().scan(shape, effort)
        x, rate = self.value(shape, effort).to("float64"), self.operand(shape, 0).to("float64")
        combine = "lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])"
        options = f"{self._known_axis(shape)}, reverse={self.chance(0.4)}"
        text = f"tw.scan({combine}, (tw.tanh({rate}), {x}), {options})[{self.pick(0, 1, 1)}]"
        return Value(text, "float64", shape)


class _UnsuitableError(Exception):
    pass


def _tile_of_moderate_size(self, data, dtype, init=model.Tile.__init__):
    init(self, data, dtype)
    if dtype in FLOATS and not np.all(np.abs(self.data) < _LARGEST):
        raise _UnsuitableError


def _each(function, *values):
    """Applies `function` to arrays, or to the members of lists of them."""
    if isinstance(values[0], list):
        return [function(*members) for members in zip(*values, strict=True)]
    return function(*values)


def _inner_product(a, b, magnitude=False):
    total = 0.0
    for x, y in zip(a, b, strict=True):
        terms = _each(lambda p, q: np.asarray(p) * np.asarray(q), x, y)
        total += np.sum(np.abs(terms) if magnitude else terms)
    return total


@dataclass
class Case:
    program: Program  # its arguments have the layouts, and `inputs` the values
    inputs: dict
    directions: dict  # for the inputs whose gradients are wanted
    gradients: dict  # for some of the results
    expected: float = 0.0
    noise: float = 0.0

    def moved(self, step):
        along = {
            n: _each(lambda x, d: x + step * d, self.inputs[n], d)
            for n, d in self.directions.items()
        }
        return self.inputs | along

    def modelled(self, step):
        """The inner product of the results with their gradients, and its terms' magnitude."""

        def tensor(value):
            if not isinstance(value, np.ndarray | np.generic | list):
                return value
            return _each(lambda x: model.Tensor(np.asarray(x), x.dtype.name), value)

        function = self.program.function(model)
        outputs = function(*map(tensor, self.moved(step).values()))
        names = re.findall(r"y\d+", self.program.text.rpartition("return")[2])
        values = [
            output[...].data
            for name, output in zip(names, outputs, strict=True)
            if name in self.gradients
        ]
        return [_inner_product(values, self.gradients.values(), each) for each in (False, True)]

    def __str__(self):
        return f"{self.program}# wanted: {list(self.directions)}; given: {list(self.gradients)}"


def _widened(array, rng):
    """The same layout, with floats in float64 and of values that do not tie."""
    if array.dtype not in FLOATS:
        return array.view(array.memory)
    return array.view(rng.normal(size=array.memory.shape))


def _case(random, origin, budget):
    program = _Smooth(random).program(origin)
    if not budget / 3 <= _cost(program) <= budget:
        raise _UnsuitableError
    rng = np.random.default_rng(random.getrandbits(32))
    inputs, outputs, lines = {}, {}, []
    for name, argument in program.arguments.items():
        if not name.startswith("y"):
            is_array = isinstance(argument, Array | list)
            inputs[name] = _each(lambda x: _widened(x, rng), argument) if is_array else argument
        elif twin := next((other for other, array in outputs.items() if array is argument), None):
            lines.append(f"{name} = {twin}")
        else:
            outputs[name], inputs[f"like_{name}"] = argument, np.zeros(argument.shape, "int8")
            lines.append(f"{name} = tw.output(like_{name}.shape, tw.{argument.dtype})")
    floats = [name for name, array in outputs.items() if array.dtype in FLOATS]
    candidates = [
        name for name, x in inputs.items() if name[0] == "x" and np.asarray(x).dtype == float
    ]
    if not floats or not candidates:
        raise _UnsuitableError

    def some(names):
        return [name for name in names if random.random() < 0.8] or names[-1:]

    returned = some(floats)
    text = "\n    ".join([f"def kernel({', '.join(inputs)}):", *lines])
    text += f"\n{program.text.partition(chr(10))[2]}    return ({', '.join(returned)},)\n"
    text = re.sub(r"tw\.(b?float16|float32)", "tw.float64", text)
    return Case(
        Program(origin, text, program.arguments),
        inputs,
        {
            name: _each(lambda x: rng.normal(size=x.shape), inputs[name])
            for name in some(candidates)
        },
        {name: rng.normal(size=outputs[name].shape) for name in some(returned)},
    )


def generate(seed, budget=12):
    """The first case from `seed` that has a derivative, and one that is not zero."""
    for attempt in itertools.count():
        try:
            case = _case(
                Random(f"{seed} {attempt}"), f"gradient seed {seed}, budget {budget}", budget
            )
            with (
                np.errstate(all="ignore"),
                mock.patch.object(model, "_require_exact"),
                mock.patch.object(model.Tile, "__init__", _tile_of_moderate_size),
            ):
                (middle, magnitude), (above, _) = case.modelled(0), case.modelled(_STEP)
                if above == middle:
                    continue
                below, _ = case.modelled(-_STEP)
        except (TooLargeError, model.UnspecifiedError, _UnsuitableError):
            continue
        case.expected, case.noise = (above - below) / (2 * _STEP), 1e-15 * magnitude / _STEP
        # At a jump or a kink, the two sides disagree.
        if abs(above - 2 * middle + below) / _STEP < 1e-4 * abs(case.expected) + 4 * case.noise:
            case.noise += abs(above - 2 * middle + below) / _STEP
            return case


def _require_close(case, what, found, expected, allowed):
    if not abs(found - expected) <= allowed:
        raise MismatchError(f"{case}\n{what} is {found}, but should be {expected} within {allowed}")


def verify(case, run, twice=False):
    """Raises MismatchError unless the gradient is right, or KernelError if it is refused.

    With `twice`, the second derivative is compared with differences of the first.
    """
    backward = tw.kernel(case.program.function(tw)).vjp(*case.directions)
    given = {f"grad_{name}": gradient for name, gradient in case.gradients.items()}
    directions = list(case.directions.values())

    def slope(step):
        inputs = case.moved(step) if step else case.inputs
        found = run(backward, *map(_as_arrays, inputs.values()), **given)
        return [_inner_product(found, directions, each) for each in (False, True)]

    try:
        found, magnitude = slope(0)
        _require_close(case, "the slope", found, case.expected, _TOLERANCE * magnitude + case.noise)
        if not twice:
            return
        (above, _), (below, _) = slope(_STEP), slope(-_STEP)
        along = {f"grad_grad_{name}": _as_arrays(each) for name, each in case.directions.items()}
        second = run(backward.vjp(*case.directions), *case.inputs.values(), **given, **along)
        curvature, size = (_inner_product(second, directions, each) for each in (False, True))
        allowed = _TOLERANCE * size + (1e-14 * magnitude + abs(above - 2 * found + below)) / _STEP
        _require_close(case, "the curvature", curvature, (above - below) / (2 * _STEP), allowed)
    except MismatchError:
        raise
    except Exception as error:
        if isinstance(error, tw.KernelError) and _REFUSAL.search(str(error)):
            raise
        raise MismatchError(f"{case}\n{type(error).__name__}: {error}") from error


def verify_halves(case, run):
    """Inputs of 16 bits get the gradients that they would in float32, rounded once."""
    if re.search(r"^ *v\d+\[.*\] \+?= ", case.program.text, re.MULTILINE):
        return  # assigning to part of a tile of 16 bits rounds, which changes the function
    backward = tw.kernel(case.program.function(tw)).vjp(*case.directions)
    given = {f"grad_{name}": gradient for name, gradient in case.gradients.items()}

    def gradients(dtype):
        narrow = {
            name: _each(lambda x: x.astype("float16").astype(dtype), case.inputs[name])
            for name in case.directions
        }
        found = run(backward, *(case.inputs | narrow).values(), **given)
        return np.concatenate([np.asarray(each).ravel() for each in found])

    narrow, wide = gradients("float16"), gradients("float32")
    allowed = 2.0**-11 * np.abs(wide) + 1e-5 * np.abs(wide).max() + 2.0**-24
    for wrong in np.flatnonzero(~(np.abs(narrow - wide) <= allowed) & (np.abs(wide) < 6e4))[:1]:
        _require_close(case, "a gradient in float16", narrow[wrong], wide[wrong], allowed[wrong])


def _as_arrays(value):
    """Arithmetic on an array that has no axes gives a scalar."""
    return _each(np.asarray, value) if isinstance(value, np.generic | list) else value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--budget", type=int, default=12, help="about how many loads and stores")
    parser.add_argument("--back-ends", nargs="+", choices=BACK_ENDS, default=["checked"])
    options = parser.parse_args()
    failed, refused = set(), collections.defaultdict(set)
    for seed in range(options.first, options.first + options.count):
        case = generate(seed, options.budget)
        for back_end in options.back_ends:
            try:
                verify(case, BACK_ENDS[back_end], twice=seed % 4 == 0)
                if seed % 4 == 1:
                    verify_halves(case, BACK_ENDS[back_end])
            except tw.KernelError as error:
                refused[re.sub(r"y\d+", "y", _REFUSAL.search(str(error))[0])].add(seed)
            except MismatchError as error:
                failed.add(seed)
                print(f"# {back_end}\n{error}\n", flush=True)
    for reason, seeds in refused.items():
        print(f"{len(seeds)} refused, such as seed {min(seeds)}: {reason}")
    print(
        f"{options.count} programs from seed {options.first}: {len(failed)} failed {sorted(failed)}"
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

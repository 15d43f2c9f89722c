"""Random programs. They have no race, because a parallel iteration writes only a part of its own,
and no other iteration reads that."""

import itertools
import re
from contextlib import contextmanager
from dataclasses import replace
from random import Random

import numpy as np

from random_programs.comparison import expected_of
from random_programs.dtypes import FLOATS, HALVES
from random_programs.expressions import Expressions
from random_programs.model import UnspecifiedError
from random_programs.program import Array, Program
from random_programs.scope import ONE, Dim, Integer, Source, TooLargeError
from random_programs.subscripts import Entry, as_argument, dims_of, in_brackets, tuple_of

_STATEMENTS = (1, 2, 2, 3, 3, 4, 5)
_EFFORTS = (0, 0, 1, 1, 2, 2, 3)

# The functions whose float32 results are promised to within 4 units in the last place.
_TRANSCENDENTALS = ("exp", "log", "log1p", "tanh", "erf", "sigmoid")
_ULPS = 4

# From this seed on, a function may be swapped for one with the same types and precision. Lower
# seeds keep their programs, so that their generated code can be compared between versions.
_FIRST_SEED_WITH_SWAPS = 1000
_SWAPS = {"floor": ("floor", "round"), "exp": ("exp", "exp2"), "log1p": ("log1p", "expm1")}

# From this one on, there are scans, sorts, bitcasts, stacks and ragged loops.
FIRST_EXTENDED_SEED = 2000


# What makes a program slow to compile, roughly in units of one contiguous load.
_COSTS = {
    r"\b[xy]\d+(\[|, )": 1,
    r"tw\.(sum|mean|max|min|argmax)\(": 3,
    r"tw\.(cumsum|concat|dot|scan|sort|topk|stack)\(": 1,
    r"::-1|:2\b|\.T\b|permute|tw\.minimum\(tw\.maximum|(index|arange\(\S+\)) [*+]": 2,
}


def _cost(program):
    body = program.text.partition("\n")[2]
    used = [array for array, name in program.arrays().items() if name in body]
    strided = sum(array.strides[-1:] not in ((), (1,)) for array in used)
    return 2 * strided + sum(cost * len(re.findall(form, body)) for form, cost in _COSTS.items())


def generate(seed, budget=10):
    """The first program from `seed` that is worth compiling and has a single right result."""
    for attempt in itertools.count():
        try:
            statements = Statements(Random(f"{seed} {attempt}"))
            statements.extended = seed >= FIRST_EXTENDED_SEED
            program = statements.program(f"seed {seed}, budget {budget}")
            if not budget / 3 <= _cost(program) <= budget:
                continue
            if seed >= _FIRST_SEED_WITH_SWAPS:
                program = _with_swaps(program, Random(seed))
            expected_of(program)
        except (TooLargeError, UnspecifiedError):
            continue
        return program


def _with_swaps(program, random):
    calls = rf"(?<=tw\.)({'|'.join(_SWAPS)})(?=\()"
    text = re.sub(calls, lambda name: random.choice(_SWAPS[name[0]]), program.text)
    return replace(program, text=text)


def _shape_of(entries):
    return tuple(entry.dim for entry in dims_of(entries))


class Statements(Expressions):
    def __init__(self, random):
        super().__init__(random)
        self.lines = []
        self.depth = 1
        self.unused = []  # tiles that this block has named
        self.changed_in_part = set()
        self.whole_only = set()
        self.axes = []  # the axes that the parallel loop divides
        self.ragged = False  # then no launch can prove that one tensor may have two names

    def program(self, origin):
        count = self.pick(*_STATEMENTS)
        first = self.random.randint(1, count) if self.chance(0.6) else count
        for statements in filter(None, (first, count - first)):
            self.stage(statements)
        body = "\n".join(self.lines)
        used = [dim for dim in self.lengths if re.search(rf"\b{dim.size}\b", body)]
        lengths = "".join(f"    {dim.size} = {self.define_length(dim)}\n" for dim in used)
        text = f"def kernel({', '.join(self.arguments)}):\n{lengths}{body}\n"
        return Program(origin, text, self.arguments)

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def effort(self):
        return self.pick(*_EFFORTS)

    @contextmanager
    def block(self, *headers, **changes):
        outer, depth = self.scope, self.depth
        for header in headers:
            self.line(f"{header}:")
            self.depth += 1
        self.scope = outer.inner(**changes)
        yield self.scope
        self.scope, self.depth = outer, depth

    def statements(self, count, jumps=0.0):
        """Ends by storing the tiles that it has named, so that none is dead."""
        outer, self.unused = self.unused, []
        while count > 0:
            inside = self.random.randint(1, count)
            self.maybe_jump(jumps)
            if self.chance(0.08):
                self.define_extent()
            nests = 1.5 * (self.depth < 5)
            compound = self.weighted(
                {None: 8, self.branch: nests, self.loop: 2 * nests, self.while_loop: nests / 3}
            )
            if compound:
                if self.chance(0.6):
                    self.define()
                compound(inside)
            else:
                self.simple_statement()
            count -= inside if compound else 1
        self.maybe_jump(jumps * bool(self.unused))
        for tile in self.unused:
            self.publish(tile)
        self.unused = outer

    def simple_statement(self):
        variables = [source for source in self.scope.writable if source.is_tile]
        self.weighted(
            {
                self.store: 5,
                self.define: 2.5,
                self.reassign: 6 * bool(variables),
                self.swap: 0.5,
                self.accumulate: 1,
                self.stream: 0.6,
                self.transcendental: 0.3,
            }
        )()

    # Parallel loops.

    def stage(self, statements):
        """A parallel loop, or statements at the top level."""
        axes = self.axes = self.random.sample(self.lengths, self.pick(0, 1, 1, 1, 1, 2, 2))
        self.ragged = self.extended and bool(axes) and self.chance(0.4)
        parts, headers = (self.ragged_loops if self.ragged else self.parallel_loops)(axes)
        before = len(self.tensors)
        if self.chance(0.15):
            self.define()
            self.unused = []
        with self.block(*headers, parallel=parts, writable=[]) as scope:
            for part in parts:
                self.enter(part)
            scope.jumps = ("continue",) if parts else ()
            earlier = [
                source
                for source in scope.readable
                if not source.is_tile and source.names[0].startswith("y")
                if all(axis in source.dims for axis in axes)
                if not self.ragged or len(source.names) == 1
            ]
            if earlier and self.chance(0.6):
                scope.readable.remove(output := self.pick(*earlier))
            else:
                output = self.new_output()
            owned = dict(zip(map(output.dims.index, axes), parts, strict=True))
            output = replace(output, owned=owned)
            scope.readable.append(output)
            scope.writable.append(output)
            self.statements(statements)
        self.scope.readable += [
            tensor for tensor in self.tensors[before:] if not self.arguments[tensor.names[0]].ulps
        ]

    def parallel_loops(self, axes):
        if len(axes) == 2 and self.chance(0.5):
            sizes = self.pick((None, None), tuple(map(self.tile_size, axes)))
            spans = tuple(map(self.new_span, axes, sizes))
            given = f", {sizes}" if sizes[0] else ""
            names = ", ".join(span.span for span in spans)
            return spans, [f"for {names} in tw.tiles({tuple_of(a.size for a in axes)}{given})"]
        parts, headers = [], []
        for axis in axes:
            if self.chance(0.2) and axis.most < 20:
                parts.append(Integer(self.name("g"), 0, axis.most - 1))
                headers.append(f"for {parts[-1].text} in tw.grid({axis.size})")
            else:
                size = self.tile_size(axis) if self.chance(0.65) else None
                parts.append(self.new_span(axis, size))
                headers.append(f"for {parts[-1].span} in tw.tiles({axis.size}{self.tiling(size)})")
        return tuple(parts), headers

    def ragged_loops(self, axes):
        """Data cuts the first axis into segments, some of them empty."""
        cuts = sorted(self.random.randint(0, axes[0].most) for _ in range(self.pick(0, 1, 4)))
        ends = np.array([0, *cuts, axes[0].most], self.pick("int32", "int64"))
        starts = self.argument("s", Array(ends.dtype.name, ends, ends.shape, (1,), 0))
        size = self.tile_size(axes[0]) if self.chance(0.65) else None
        span, b = self.new_span(axes[0], size), self.name("b")
        segment = f"tw.span(int({starts}[{b}]), int({starts}[{b} + 1]))"
        parts, headers = self.parallel_loops(axes[1:])
        headers.insert(
            self.random.randint(0, len(headers)),
            f"for {span.span} in tw.tiles({segment}{self.tiling(size)})",
        )
        return (span, *parts), [f"for {b} in tw.grid({starts}.shape[0] - 1)", *headers]

    def tile_size(self, axis):
        # The model is slow for each iteration.
        return max(self.pick(1, 2, 3, 4, 5, 8, 16, 17, 32, 64), axis.most // 10)

    def tiling(self, size):
        if size is None:
            return ""
        text = self.argument("a", size) if self.chance(0.15) else size
        return f", {text}{', unroll=2' if self.chance(0.03) else ''}"

    def new_span(self, axis, size):
        name = self.name("i")
        most = max(min(size or axis.most, axis.most), 1)
        return Dim(f"{name}.size", 1, most, name, axis.over or axis, automatic=size is None)

    def enter(self, part):
        """Makes a loop's variable available."""
        if isinstance(part, Integer):
            self.scope.integers.append(part)
            return
        self.scope.spans.append(part)
        if not part.automatic:
            self.scope.integers += [
                Integer(f"{part.span}.start", 0, part.reach - 1),
                Integer(f"{part.span}.stop", 1, part.reach),
                Integer(part.size, 1, part.most),
            ]

    def own_spans(self):
        return tuple(part for part in self.scope.parallel if isinstance(part, Dim))

    def new_output(self):
        dims = list(self.axes)
        while len(dims) < 3 and self.chance(0.9 - 0.25 * len(dims)):
            dims.insert(len(dims) if self.chance(0.8) else 0, self.another_dim(dims))
        output = self.tensor([d if d in self.lengths else d.most for d in dims], written=True)
        if self.chance(0.25) and not self.ragged:
            twin = self.argument("y", self.arguments[output.names[0]])
            output = self.tensors[-1] = replace(output, names=(*output.names, twin))
        return output

    # Assignments.

    def new_shape(self):
        shape = [span for span in self.scope.spans if self.chance(0.75)][:3]
        while len(shape) < 3 and self.chance(0.8 - 0.25 * len(shape)):
            shape.append(self.another_dim(shape) if self.chance(0.85) else ONE)
        return tuple(shape)

    def define(self, value=None):
        value = value or self.value(self.new_shape(), self.effort())
        tile = Source((self.name("v"),), value.dtype, value.shape, is_tile=True)
        # The conversion makes the model copy the tile, so a change to the original misses it.
        self.line(f"{tile.names[0]} = {value.to(value.dtype) if value.text.isalnum() else value}")
        self.scope.readable.append(tile)
        self.scope.writable.append(tile)
        self.unused.append(tile)
        return tile

    def define_extent(self):
        name, most = self.name("m"), self.pick(3, 9, 20)
        self.line(f"{name} = int({self.value((), 0).to('int64')}) % {most + 1}")
        self.scope.extents.append(Dim(name, 0, most))
        self.scope.integers.append(Integer(name, 0, most))

    def publish(self, tile, text=None, dtype=None, ulps=0):
        """Stores a whole tile to a new tensor, in a part that no other iteration has."""
        parts = [part for part in self.scope.parallel if part not in tile.dims]
        axes = [self.axes[self.scope.parallel.index(part)] for part in parts]
        entries = [Entry(part.text if isinstance(part, Integer) else part.span) for part in parts]
        for dim in tile.dims:
            entries.append(Entry(dim.span or (":" if dim in self.lengths else f":{dim.size}")))
            axes.append(dim.over or (dim if dim in self.lengths else dim.most))
        output = self.tensor(axes, dtype or tile.dtype, written=True, ulps=ulps)
        self.line(f"{output.names[0]}{in_brackets(entries)} = {text or tile.names[0]}")

    def transcendental(self):
        x = self.value(self.new_shape(), self.effort()).to("float32")
        tile = Source((), "float32", x.shape)
        self.publish(tile, f"tw.{self.pick(*_TRANSCENDENTALS)}({x})", ulps=_ULPS)

    def store(self):
        tiles = [each for each in self.scope.writable if each.is_tile and each.dims]
        tiles = [tile for tile in tiles if tile.names not in self.whole_only]
        target = self.pick(*tiles * 2, *(each for each in self.scope.writable if not each.is_tile))
        self.changed_in_part.add(target.names)
        entries = self.window(target)
        shape, name = _shape_of(entries), self.pick(*target.names)
        value = self.operand(shape, self.effort())
        if not target.is_tile and self.chance(0.2):
            mask = self.condition(shape, 0)
            self.line(f"tw.store({name}, {as_argument(entries)}, {value}, where={mask})")
        else:
            self.line(f"{name}{in_brackets(entries)} {self.pick('=', '=', '=', '+=')} {value}")

    def reassign(self):
        tile = self.pick(*(source for source in self.scope.writable if source.is_tile))
        (name,) = tile.names
        if tile.names in self.changed_in_part or self.chance(0.6):
            text = f"({name} {self.pick('+', '+', '*')} {self.operand(tile.dims, self.effort())})"
        else:
            text = self.value(tile.dims, self.effort())
        self.line(f"{name} = {text}.to(tw.{tile.dtype})")

    def swap(self):
        tiles = [source for source in self.scope.writable if source.is_tile]
        a = self.pick(*tiles) if tiles else self.define()
        twins = [tile for tile in tiles if tile.dims == a.dims and tile is not a]
        b = self.pick(*twins) if twins else self.define(self.value(a.dims, 0))
        (x,), (y,) = a.names, b.names
        self.line(f"{x}, {y} = {y}.to(tw.{a.dtype}), ({x} + {y}).to(tw.{b.dtype})")

    def summed_over(self, spans, shape, integral=False):
        """A value of `shape` that adds up to the same however `spans` are cut."""
        with self.summands():
            terms = self.value((*spans, *shape), self.pick(0, 1))
        if integral and terms.dtype in FLOATS:
            terms = terms.to("int32")
        if not spans:
            return terms
        text = f"tw.sum({terms}, {tuple(range(len(spans)))})"
        return replace(terms, text=text, dtype=self.sum_type(terms), shape=shape)

    def accumulate(self):
        dtype = self.pick("float32", "float32", "float64", *HALVES, "int8", "int32", "int64")
        # Unless the sum has a private copy, each addition rounds to the tensor's type.
        unordered = self.chance(0.3)
        if dtype in HALVES and (unordered or not self.scope.parallel):
            dtype = "float32"
        dims = [self.pick(*self.lengths, 1, 5) for _ in range(self.pick(0, 1, 1, 1, 2))]
        target = self.tensor(dims, dtype, written=True)
        automatic = [span for span in self.own_spans() if span.automatic]
        if len(dims) == 1 and target.dims[0].least and self.chance(0.4):
            shape = (*automatic, self.another_dim(automatic))
            index = tuple_of([self.index_into(target.dims[0], self.value(shape, 0))])
            value = self.summed_over((), shape, dtype not in FLOATS)
        else:
            entries = self.window(target)
            index, shape = as_argument(entries), _shape_of(entries)
            value = self.summed_over(automatic, shape, dtype not in FLOATS)
        mask = f", where={self.condition(shape, 0)}" if self.chance(0.2) else ""
        function = "atomic_add" if unordered else "accumulate"
        self.line(f"tw.{function}({target.names[0]}, {index}, {value}{mask})")

    # Sequential control.

    def stream(self):
        """A sum in steps of the compiler's choosing."""
        shape, axis = self.new_shape()[:2], self.pick(*self.lengths)
        span, name = self.new_span(axis, None), self.name("v")
        outer, self.scope = self.scope, self.scope.inner()
        terms = self.summed_over([span], shape)
        self.scope = outer
        zeros = f"tw.full({tuple_of(dim.size for dim in shape)}, 0, tw.{terms.dtype})"
        self.line(f"{name} = {zeros}")
        with self.block(f"for {span.span} in tw.steps({axis.size})"):
            self.line(f"{name} += {terms}")
        self.unused.append(Source((name,), terms.dtype, shape, is_tile=True))

    def scalar_condition(self):
        if self.chance(0.4):
            return self.condition((), self.pick(0, 0, 1))
        a, b = self.integer(), self.integer()
        return self.pick(f"{a} < {b}", f"{a} >= {b}", f"{a} % 2 == 0", f"{a} > 1 and {b} != 3")

    def branch(self, count):
        jumps = self.scope.jumps and self.chance(0.25)
        with self.block(f"if {self.scalar_condition()}") as scope:
            if jumps:  # changing part of a tile that is then dropped is an error
                self.whole_only = self.whole_only | {tile.names for tile in scope.writable}
            self.statements(count - count // 2)
            if jumps:
                self.line(self.pick(*scope.jumps))
        if count > 1:
            with self.block("else"):
                self.statements(count // 2)

    def maybe_jump(self, probability):
        if self.chance(probability):
            with self.block(f"if {self.scalar_condition()}"):
                self.line(self.pick(*self.scope.jumps))

    def loop_body(self, count):
        self.scope.jumps = ("break", "continue")
        self.statements(count, jumps=0.2)

    def loop(self, count):
        dim = self.another_dim(())
        if self.chance(0.5) and (dim.span or dim in self.lengths):
            size = self.tile_size(dim)
            variable = self.new_span(dim, size)
            header = f"for {variable.span} in tw.steps({dim.span or dim.size}{self.tiling(size)})"
        else:
            stop, most = (dim.size, dim.most) if dim.most < 10 else (f"{self.integer()} % 6", 5)
            variable = Integer(self.name("k"), 0, most - 1)
            ends = self.pick(stop, stop, f"1, {stop}, 2", f"{stop} - 1, -1, {self.pick(-1, -2)}")
            header = f"for {variable.text} in range({ends})"
        with self.block(header):
            self.enter(variable)
            self.loop_body(count)

    def while_loop(self, count):
        counter = Integer(self.name("k"), 1, 3)
        self.line(f"{counter.text} = 0")
        also = f" and {self.condition((), 0)}" if self.chance(0.4) else ""
        with self.block(f"while {counter.text} < {counter.most}{also}"):
            self.line(f"{counter.text} += 1")
            self.enter(counter)
            self.loop_body(count)

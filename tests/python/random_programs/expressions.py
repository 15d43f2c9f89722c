"""Random expressions of a given shape."""

from contextlib import contextmanager
from dataclasses import dataclass

from random_programs import model
from random_programs.dtypes import ALL, FLOATS, INTEGERS, arithmetic, promote, real, width
from random_programs.program import random_array
from random_programs.scope import ONE, Dim, Source, fixed
from random_programs.subscripts import Subscripts, tuple_of

_FEW = ("1", "2", "3")


@dataclass(frozen=True)
class Value:
    text: str
    dtype: str | type  # `int` or `float` for a Python number
    shape: tuple = ()

    def __str__(self):
        return self.text

    def to(self, dtype):
        return Value(f"{self}.to(tw.{dtype})", dtype, self.shape)


def _sizes(shape):
    return tuple_of(dim.size for dim in shape)


def _replaced(shape, axis, *dims):
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def _along(text, axis, rank):
    """A vector, laid along one axis."""
    return text + (f"[:{', None' * (rank - 1 - axis)}]" if axis < rank - 1 else "")


class Expressions(Subscripts):
    """`effort` is about the number of operations that an expression may have."""

    tame = False  # whether values must be small enough to sum exactly
    extended = False  # whether to use scans, sorts, bitcasts, stacks and ragged loops

    @contextmanager
    def summands(self):
        outer, self.tame = self.tame, True
        yield
        self.tame = outer

    def value(self, shape, effort):
        """A tile of exactly `shape`."""
        if effort <= 0:
            return self.stretched(self.leaf(shape), shape)
        known = [axis for axis, dim in enumerate(shape) if not dim.automatic]
        may_grow = len(shape) < 4
        make = self.weighted(
            {
                self.binary: 11,
                self.unary: 1.5,
                self.cast: 2,
                self.comparison: 1.5,
                self.choice: 1.5,
                self.reduction: 4 * may_grow,
                self.product: 2 * (0 < len(shape) < 4),
                self.gather: 1,
                self.shifted_load: 1 * bool(shape),
                self.permutation: 1 * (len(shape) > 1),
                self.subscripted: 1.5 * may_grow,
                self.reshape: 2 * (bool(known) and may_grow),
                self.concatenation: 1.5 * any(shape[axis].least for axis in known),
                self.running_sum: 1 * bool(known),
                self.scan: 4 * (self.extended and bool(known)),
                self.ordering: 4 * (self.extended and bool(known)),
                self.bitcast: 2 * (self.extended and not self.tame),
                self.stack: 6 * (self.extended and any(dim.size in _FEW for dim in shape)),
            }
        )
        return make(tuple(shape), effort - 1)

    def operand(self, shape, effort):
        """A tile that broadcasts to `shape`."""
        if self.chance(0.3):
            shape = [ONE if self.chance(0.5) else dim for dim in shape]
            shape = shape[self.random.randint(0, len(shape)) if self.chance(0.4) else 0 :]
        return self.value(shape, effort) if effort > 0 else self.leaf(shape)

    def partner(self, tile, effort):
        """A second operand for `tile`."""
        if effort > 0 or self.chance(0.65):
            return self.operand(tile.shape, effort)
        # A Python integer has to fit the type that it meets.
        narrow = tile.dtype in ("uint8", "int8", "int16")
        if self.chance(0.35):
            return Value(f"({self.integer()} % 100)" if narrow else self.integer(), int)
        numbers = [0, 1, 2, 3, 7, 0.5, -1.5] + [-1, -7] * (tile.dtype != "uint8")
        number = self.pick(*numbers, *([] if self.tame else [0.1, 1e10, 127 if narrow else 70001]))
        text = f"({number})" if self.chance(0.8) else self.argument("a", number)
        return Value(text, type(number))

    def stretched(self, value, shape):
        if value.shape == tuple(shape):
            return value
        return Value(f"tw.full({_sizes(shape)}, {value})", value.dtype, tuple(shape))

    def condition(self, shape, effort):
        if shape and self.chance(0.4):
            axis = self.random.randrange(len(shape))
            positions = _along(shape[axis].positions, axis, len(shape))
            return f"({positions} {self.pick('<', '<=', '>', '>=', '==', '!=')} {self.integer()})"
        value = self.operand(shape, effort)
        return value.text if value.dtype == "bool" else f"({value} {self.pick('<', '>')} 2)"

    # Leaves.

    def leaf(self, shape):
        """A tile that broadcasts to `shape`. Memory that the program writes is the likeliest."""
        shape = tuple(shape)
        sources = [source for source in self.scope.readable if source.tame or not self.tame]
        sources += [source for source in self.scope.writable if source in sources] * 2
        sources += [source for source in sources if source.is_tile]
        for source in self.random.sample(sources, min(len(sources), self.pick(0, 2, 4, 4))):
            seen = self.view(source, shape)
            if seen and (seen[1] or not shape or self.chance(0.2)):
                return Value(seen[0], source.dtype, seen[1])
        if shape and self.chance(0.1):
            return Value(shape[-1].positions, "int64", shape[-1:])
        while True:
            source = self.new_input(shape)
            if seen := self.view(source, shape):
                return Value(seen[0], source.dtype, seen[1])

    def new_input(self, shape):
        dims = []
        for dim in shape:
            whole = dim.over or dim
            if whole in self.lengths and self.chance(0.8):
                dims.append(whole)
            elif dim is not ONE:
                dims.append(whole.most * self.pick(1, 1, 2) + self.pick(0, 1, 3))
        if self.chance(0.15):
            self.random.shuffle(dims)
        if len(dims) < 3 and self.chance(0.15 if dims else 0.9):
            dims.insert(self.random.randint(0, len(dims)), self.pick(1, 2, 5, 40))
        source = self.tensor(dims, tame=self.tame or self.chance(0.5))
        if self.chance(0.06):
            return self.in_a_list(source)
        self.scope.readable.append(source)
        return source

    def in_a_list(self, source):
        """Makes a new input one of a list of tensors."""
        self.tensors.remove(source)
        (name,), count = source.names, self.pick(1, 3, 5)
        shape = self.arguments[name].shape
        self.arguments[name] = [
            random_array(self.random, source.dtype, shape, tame=source.tame, written=False)
            for _ in range(count)
        ]
        member = f"{name}[{self.position(Dim(f'len({name})', count, count))}]"
        dims = [
            dim if dim in self.lengths else Dim(f"{member}.shape[{axis}]", dim.least, dim.most)
            for axis, dim in enumerate(source.dims)
        ]
        return Source((member,), source.dtype, tuple(dims))

    # Element-wise operations.

    def _pair(self, shape, effort):
        share = self.random.randint(0, effort // 2)
        tile = self.value(shape, effort - share)
        pair = [tile, self.partner(tile, share)]
        return pair if self.chance(0.65) else pair[::-1]

    def binary(self, shape, effort):
        a, b = self._pair(shape, effort)
        dtype = promote(a.dtype, b.dtype)
        forms = {"({} + {})": 4, "({} * {})": 3, "tw.minimum({}, {})": 1, "tw.maximum({}, {})": 1}
        if dtype != "bool":
            forms["({} - {})"] = 3
        if dtype not in FLOATS:
            forms |= {"({} & {})": 1, "({} | {})": 1, "({} ^ {})": 1}
        if dtype in INTEGERS:
            forms |= {"({} << {})": 0.7, "({} >> {})": 0.7, "tw.cdiv({}, ({} | 1))": 0.3}
            forms |= {"({} // ({} | 1))": 0.7, "({} % ({} | 1))": 0.7}
            if b.dtype == "bool":  # or-ing it with 1 would change the type
                forms = {form: weight for form, weight in forms.items() if "| 1" not in form}
        if not self.tame:
            forms["({} / {})"] = 1.5
            if dtype in FLOATS:
                forms |= {"({} // {})": 0.3, "({} % {})": 0.3}
        form = self.weighted(forms)
        return Value(form.format(a, b), real(dtype) if " / " in form else dtype, shape)

    def unary(self, shape, effort):
        x = self.value(shape, effort)
        forms = ["tw.floor({})"] if x.dtype in FLOATS else ["(~{})"]
        if x.dtype != "bool":
            forms += ["(-{})", "tw.abs({})"]
        if not self.tame and self.chance(0.2):
            return Value(f"tw.sqrt({x})", real(x.dtype), shape)
        return Value(self.pick(*forms).format(x), arithmetic(x.dtype), shape)

    def cast(self, shape, effort):
        return self.value(shape, effort).to(self.any_type())

    def bitcast(self, shape, effort):
        x = self.value(shape, effort)
        dtype = self.pick(*(other for other in ALL[1:] if width(other) == width(x.dtype)))
        return Value(f"{x}.bitcast(tw.{dtype})", dtype, shape)

    def comparison(self, shape, effort):
        a, b = self._pair(shape, effort)
        return Value(f"({a} {self.pick('<', '<=', '>', '>=', '==', '!=')} {b})", "bool", shape)

    def choice(self, shape, effort):
        a, b = self._pair(shape, effort)
        text = f"tw.where({self.condition(shape, 0)}, {a}, {b})"
        return Value(text, promote(a.dtype, b.dtype), shape)

    # Reductions.

    def reduction(self, shape, effort):
        keep = ONE in shape and self.chance(0.8)
        if keep:
            axes = [axis for axis, dim in enumerate(shape) if dim is ONE]
            whole = list(shape)
        else:
            rank = len(shape) + self.pick(1, 1, 1, 2)
            axes = sorted(self.random.sample(range(rank), rank - len(shape)))
            rest = iter(shape)
            whole = [ONE if axis in axes else next(rest) for axis in range(rank)]
        for axis in axes:
            whole[axis] = self.another_dim(whole)
        name = self.pick("sum", "sum", "max", "min", "mean", *["argmax"] * (len(axes) == 1))
        name = "sum" if name == "mean" and self.tame else name
        if name in ("sum", "mean"):
            with self.summands():
                x = self.value(whole, effort)
        else:
            x = self.value(whole, effort)
        dtype = {"sum": self.sum_type(x), "mean": real(x.dtype), "argmax": "int64"}
        axis = tuple(axes) if len(axes) > 1 else axes[0] - self.pick(0, len(whole))
        text = f"tw.{name}({x}, {axis}{', keepdims=True' if keep else ''})"
        return Value(text, dtype.get(name, arithmetic(x.dtype)), shape)

    @staticmethod
    def sum_type(x):
        return arithmetic(x.dtype) if x.dtype in FLOATS else "int64"

    def running_sum(self, shape, effort):
        with self.summands():
            x = self.value(shape, effort)
        return Value(f"tw.cumsum({x}, {self._known_axis(shape)})", self.sum_type(x), shape)

    def scan(self, shape, effort):
        """By a function that is exactly associative."""
        x = self.value(shape, effort)
        options = f"{self._known_axis(shape)}, reverse={self.chance(0.4)}"
        if x.dtype in INTEGERS and not self.tame and self.chance(0.6):
            pair = f"({x}, {self.operand(shape, 0).to(x.dtype)})"
            combine = "lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])"
            return Value(f"tw.scan({combine}, {pair}, {options})[1]", x.dtype, shape)
        combine, dtype = self.pick(
            ("lambda p, q: p", x.dtype),
            ("tw.maximum", arithmetic(x.dtype)),
            (f"lambda p, q: tw.where(q > {self.integer()}, q, p)", arithmetic(x.dtype)),
        )
        return Value(f"tw.scan({combine}, {x}, {options})", dtype, shape)

    def ordering(self, shape, effort):
        axis, part = self._known_axis(shape), self.pick(0, 1)
        if self.chance(0.5):
            x = self.value(shape, effort)
            text = f"tw.sort({x}, {axis}, descending={self.chance(0.5)})"
        else:
            length = fixed(shape[axis].most + self.pick(0, 1, 40))
            x = self.value(_replaced(shape, axis, length), effort)
            text = f"tw.topk({x}, {shape[axis].size}, {axis})"
        return Value(f"{text}[{part}]", (x.dtype, "int64")[part], shape)

    def product(self, shape, effort):
        inner = self.another_dim(shape)
        if len(shape) == 1 or self.chance(0.15):
            shapes = self.pick(
                [(*shape, inner), (inner,)], [(inner,), (*shape[:-1], inner, shape[-1])]
            )
        else:
            batch = self.pick(shape[:-2], ())
            shapes = [(*shape[:-1], inner), (*batch, inner, shape[-1])]
        with self.summands():
            a, b = (self.value(each, effort // 2) for each in shapes)
        return Value(f"tw.dot({a}, {b})", model.dot_type(a.dtype, b.dtype), shape)

    # Moving elements about.

    def _known_axis(self, shape):
        return self.pick(*(axis for axis, dim in enumerate(shape) if not dim.automatic))

    def permutation(self, shape, effort):
        order = self.random.sample(range(len(shape)), len(shape))
        x = self.value([shape[order.index(axis)] for axis in range(len(shape))], effort)
        return Value(f"{x}.permute{tuple(order)}", x.dtype, shape)

    def subscripted(self, shape, effort):
        """Part of a computed tile."""
        dims = [dim if dim.automatic or self.chance(0.5) else fixed(dim.reach + 2) for dim in shape]
        if self.chance(0.3):
            dims.insert(self.random.randint(0, len(dims)), self.another_dim(dims))
        x = self.value(dims, effort)
        seen = self.view(Source((x.text,), x.dtype, x.shape, is_tile=True), shape)
        return self.stretched(Value(seen[0], x.dtype, seen[1]) if seen else self.leaf(shape), shape)

    def reshape(self, shape, effort):
        axis = self._known_axis(shape)
        a = shape[axis]
        options = [_replaced(shape, axis, ONE, a), _replaced(shape, axis, a, ONE)]
        if a.least == a.most:
            factors = [n for n in range(2, a.most) if a.most % n == 0]
            options += [_replaced(shape, axis, fixed(n), fixed(a.most // n)) for n in factors]
        for first in range(len(shape) - 1):
            a, b = shape[first : first + 2]
            if not a.automatic and not b.automatic:
                merged = Dim(f"({a.size} * {b.size})", a.least * b.least, a.most * b.most)
                for middle in [(merged,), (b, a)] * 2:
                    options.append((*shape[:first], *middle, *shape[first + 2 :]))
        x = self.value(self.pick(*options), effort)
        sizes = [dim.size for dim in shape]
        if all(dim.least for dim in shape) and self.chance(0.4):
            sizes[self.random.randrange(len(sizes))] = "-1"
        return Value(f"{x}.reshape({', '.join(sizes)})", x.dtype, shape)

    def concatenation(self, shape, effort):
        axis = self.pick(*(i for i, dim in enumerate(shape) if dim.least and not dim.automatic))
        dim = shape[axis]
        count = self.random.randint(1, dim.least)
        parts = [fixed(count), Dim(f"({dim.size} - {count})", dim.least - count, dim.most - count)]
        self.random.shuffle(parts)
        a, b = (self.value(_replaced(shape, axis, part), effort // 2) for part in parts)
        dtype = a.dtype if a.dtype == b.dtype else promote(a.dtype, b.dtype)
        return Value(f"tw.concat([{a}, {b}], {axis})", dtype, shape)

    def stack(self, shape, effort):
        axis = self.pick(*(i for i, dim in enumerate(shape) if dim.size in _FEW))
        count = shape[axis].most
        layers = [self.value(_replaced(shape, axis), effort // count) for _ in range(count)]
        dtype = model.joined_type([layer.dtype for layer in layers])
        return Value(f"tw.stack([{', '.join(map(str, layers))}], {axis})", dtype, shape)

    def index_into(self, dim, index):
        """Any values as positions in `dim`, which is not empty."""
        # A small divisor fits every integer type, and the remainder is a valid position.
        index = index if index.dtype in INTEGERS else index.to("int32")
        if dim.most < 128 and self.chance(0.3):
            return f"{index} % {dim.size}"
        return f"tw.minimum(tw.maximum({index.to('int64')}, 0), {dim.size} - 1)"

    def gather(self, shape, effort):
        """Elements at positions that come from data."""
        tables = [
            source
            for source in self.scope.readable
            if 0 < len(source.dims) < 3
            and not source.owned
            and (source.tame or not self.tame)
            and all(dim.least and not dim.automatic for dim in source.dims)
        ]
        if tables and self.chance(0.7):
            table = self.pick(*tables)
        else:
            table = self.tensor([self.pick(1, 6, 11) for _ in range(self.pick(1, 1, 2))])
        indices = [self.value(shape, effort), *(self.operand(shape, 0) for _ in table.dims[1:])]
        self.random.shuffle(indices)
        subscript = ", ".join(map(self.index_into, table.dims, indices))
        return Value(f"{self.pick(*table.names)}[{subscript}]", table.dtype, shape)

    def shifted_load(self, shape, effort):
        """A load that hangs over the edge of its tensor, where it is masked."""
        source = self.tensor([dim.reach for dim in shape], tame=self.tame or self.chance(0.5))
        axis, shift = self.random.randrange(len(shape)), self.pick(-17, -2, -1, 1, 3)
        spans = [dim.as_span for dim in shape]
        spans[axis] += f" + {shift}"
        positions = _along(f"({shape[axis].positions} + {shift})", axis, len(shape))
        mask = f"({positions} >= 0)" if shift < 0 else f"({positions} < {source.dims[axis].size})"
        if effort:
            mask += f" & {self.condition(shape, effort - 1)}"
        other = self.pick("", ", other=1", ", other=-3")
        text = f"tw.load({source.names[0]}, {tuple_of(spans)}, where={mask}{other})"
        return Value(text, source.dtype, shape)

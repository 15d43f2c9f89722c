"""Seeded programs of containers, aliases, closures and control flow, run as Python and as kernels.

From tests/python, `python -m frontend.python_programs FIRST COUNT` is a long run, which prints each
program whose results differ.
"""

import collections
import functools
import itertools
import linecache
import random
import sys

import numpy as np

import tilewright as tw

Pair = collections.namedtuple("Pair", "left right")
GLOBALS = {
    **{"functools": functools, "itertools": itertools, "Pair": Pair},
    **{"TABLE": {0: 5, 1: 7, 3: 11}, "WEIGHTS": [2, 3, 5], "ODD": frozenset([1, 3, 5])},
}

# A word in angle brackets is replaced by one of its choices. A name is always the first few.
GRAMMAR = {
    "int": [
        *("<n>", "<n>", "<n>", "<digit>", "<k>"),
        *("int(x[<digit>])", "<l>[<index>]", "<l>[<index>]", "d[<key>]"),
        *("(<int> + <int>)", "(<int> - <int>)", "(<int> * <digit>)", "(<int> // 2)"),
        *("(<int> % 3)", "(<int> if <bool> else <int>)", "(<int> or <int>)", "(<int> and <int>)"),
        *("min(<int>, <int>)", "max(<items>, default=<int>)", "abs(<int>)", "len(<list>)"),
        *("sum(<items>)", "sum(<items>)", "<f>(<int>)", "<f>(<int>)", "int(<bool>)"),
        *("d.get(<key>, <int>)", "TABLE.get(<small>, -1)", "WEIGHTS[<index>]", "next(<i>, <int>)"),
        *("<list>.count(<int>)", "t[<bit>]", "Pair(<int>, <int>).right", "helper(<int>, <l>)"),
        *("max(<list>, key=<f>)", "functools.reduce(lambda u, v: u * 2 - v, <items>, 1)"),
        "((<bool>) + (<bool>))",
    ],
    "bool": [
        *("<n> > <int>", "n > <digit>", "<int> == <int>", "<int> < <int> <= <int>", "(not <int>)"),
        *("(<bool> and <bool>)", "(<bool> or <bool>)", "<int> in <list>", "<small> in TABLE"),
        *("<int> not in ODD", "<int> in range(1, <int>, 2)", "<key> in d", "<list> == <list>"),
        *("t < (<int>, <int>)", "<l> is <l>", "any(v > <int> for v in <items>)", "all(<items>)"),
        *("bool(range(<int>))", "<int> in d.values()", "isinstance(<l>, list)", "bool(<list>)"),
    ],
    "list": [
        *("<l>", "<l>", "<l>", "[<int>, <int>, <int>]", "[<int>, <int>, <int>]", "list(<l>)"),
        *("<l>[::-1]", "<l>.copy()", "(<l> if <bool> else <l>)", "[<of_v> for v in <l>]"),
        *(
            "(<l>[1:] + [<int>])",
            "([<int>] * 3)",
            "sorted(WEIGHTS, key=<f>)",
            "[*t, <int>]",
            "box[0]",
        ),
    ],
    "items": [
        *(
            "<list>",
            "<list>",
            "t",
            "<i>",
            "<iterator>",
            "<iterator>",
            "d.values()",
            "range(<digit>)",
        ),
    ],
    "iterator": [
        *("(<of_v> for v in <items>)", "(<of_v> for v in <items>)", "iter(<list>)"),
        *("reversed(<l>)", "map(<f>, <items>)", "(u + v for u, v in enumerate(<items>))"),
        *("(u - v for u, v in zip(<items>, <items>))", "itertools.chain(<items>, <items>)"),
        *("itertools.accumulate(<items>)", "itertools.islice(<items>, 2)", "reversed(range(3))"),
        "(u * v for u in (1, 2) for v in <l>)",
    ],
    "of_v": ["v + <n>", "v * 2 - <int>", "<f>(v)", "v + <l>[<index>]"],
    "function": ["lambda v: v * 2 + <n>", "lambda v, w=<n>: v - w", "lambda v: <l>[<index>] + v"],
    "statement": [
        *("<n> = (<int>) % 97", "<n> = (<int>) % 97", "<n> += <digit>", "a, b = b, a"),
        *("out[<digit>] = (out[<digit>] + <int>) % 97", "<l>[<index>] = (<int>) % 97"),
        *("<l>[<index>] += 1", "<l> = <list>", "<l> = <list>", "p, q = q, p", "t = (<n>, t[0])"),
        *("t = Pair(<n>, <n>)", "a, *_, c = <list>"),
    ],
    # These are refused in most loops and branches, so they stand there less often.
    "rare": [
        *("<l>.reverse()", "<l>.append(<n>); <l>.pop(0)", "<l> *= 1", "d[<key>] = <n>"),
        *(
            "d |= {'k': <n>}",
            "e = d; e['j'] = <n>",
            "box[0] = <l>",
            "box = [<l>]",
            "<i> = <iterator>",
        ),
        *("<i> = <iterator>", "<f> = <function>", "<l>[:] = <list>", "d.setdefault(<small>, <n>)"),
    ],
    "loop": [
        *("for k in range(n)", "for k in range(n)", "for k in range(3)", "for k in (0, 1)"),
        *("for k, c in enumerate(<items>)", "for b in <items>", "for k in reversed(range(n))"),
        *("for k, b in zip(range(n), range(2, 9))", "for k in range(min(n, 1))"),
    ],
    "n": "abc",
    "l": "pqr",
    "i": "ij",
    "f": "fg",
    "k": "k",
    "bit": "01",
    "digit": "0123",
    "index": ["0", "1", "2", "-1"],
    "key": ["'j'", "'k'"],
    "small": ["0", "1", "2", "n", "k"],
}
SIMPLE = {"int": 5, "bool": 2, "list": 3, "items": 3, "iterator": 5, "of_v": 1}

PRELUDE = """\
a, b, c, k = n, 2, int(x[0]), 0
p, q = [n, 1, int(x[1])], [3, int(x[2]), 0]
r, t, d, box = p, (n, 4), {'j': 1, 'k': n}, [q]
i, j = reversed((1, 2, 3)), (v * 2 for v in WEIGHTS)
f, g = (lambda v: v + 1), (lambda v: 7 - v)
"""


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def expand(self, text, depth=0):
        before, found, rest = text.partition("<")
        word, _, after = rest.partition(">")
        if not found:
            return text
        if word not in GRAMMAR:
            return f"{before}<{self.expand(rest, depth)}"
        choices = GRAMMAR[word]
        if depth > self.random.choice([1, 1, 2, 3]):
            choices = choices[: SIMPLE.get(word)]
        chosen = self.expand(self.random.choice(choices), depth + 1)
        return before + chosen + self.expand(after, depth)

    def block(self, depth, jumps, count):
        return [line for _ in range(count) for line in self.statement(depth, jumps)]

    def nested(self, heading, depth, jumps):
        body = self.block(depth + 1, jumps, self.random.randint(1, 2))
        return [self.expand(heading) + ":", *("    " + line for line in body)]

    def statement(self, depth, jumps):
        draw = self.random.random() + 0.15 * depth
        if draw < 0.2:
            otherwise = self.nested("else", depth, jumps) if self.random.random() < 0.5 else []
            return self.nested("if <bool>", depth, jumps) + otherwise
        if draw < 0.33:
            return self.nested("<loop>", depth, ["break", "continue"])
        if draw < 0.36:
            counter = f"w{depth}"
            heading, *body = self.nested(f"while {counter} < n", depth, ["break"])
            return [f"{counter} = 0", heading, f"    {counter} += 1", *body]
        if self.random.random() < 0.1:
            return [self.expand("if <bool>:"), "    " + self.random.choice(jumps)]
        is_rare = self.random.random() < (0.05 if depth else 0.35)
        return [self.expand("<rare>" if is_rare else "<statement>")]

    def helper(self):
        """Early returns, partial and whole. A few are nested, and many set a flag."""
        lines = []
        for _ in range(self.random.choice([1, 2, 7])):
            low, high, step = (self.random.randint(0, 6) for _ in range(3))
            lines += self.random.choice(
                [
                    [f"if u == {low}:", f"    return u + {step}"],
                    [
                        f"if u > {low}:",
                        f"    u -= {step}",
                        f"    if s[1] < {high}:",
                        "        return u",
                    ],
                    [
                        f"if u < {low}:",
                        "    u += s[0]",
                        "else:",
                        f"    if u > {high}:",
                        "        return -u",
                    ],
                    [f"if u != {low}:", f"    u = u * 2 - {step}", "else:", "    return s[2]"],
                ]
            )
        return [*lines, "return u * 3"]

    def program(self):
        body = self.block(0, ["return"], self.random.randint(2, 6))
        ending = self.random.sample(
            ["a", "b", "c", "p[0] + 2 * p[2]", "q[0] + 2 * q[1]", "r[0] - r[1]", "t[0]", "d['j']"],
            5,
        )
        body += [f"out[{position}] = {value}" for position, value in enumerate(ending, 4)]
        functions = {
            "helper(u, s)": self.helper(),
            "program(x, n, out)": PRELUDE.splitlines() + body,
        }
        return "".join(
            f"def {heading}:\n" + "".join(f"    {line}\n" for line in lines)
            for heading, lines in functions.items()
        )


def load(text, name, namespace):
    """Runs `text` as a notebook runs a cell."""
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    exec(compile(text, name, "exec"), namespace)
    return namespace


def compare(seed, run=tw.Kernel.check):
    """Gives "same", "refused", "invalid" if Python itself fails, or else what differs."""
    text = Generator(seed).program()
    program = load(text, f"<program {seed}>", dict(GLOBALS))["program"]
    kernel = tw.kernel(program)
    x = np.random.default_rng(seed).integers(-3, 7, 4)
    outcome = "invalid"
    for n in (0, 1, 2, 4):
        expected, out = np.zeros((2, 9), np.int64)
        try:
            program(x, n, expected)
        except (LookupError, ValueError, RuntimeError):
            continue
        try:
            run(kernel, x, n, out)
        except tw.KernelError:
            return "refused"
        if out.tolist() != expected.tolist():
            return f"{text}\nx = {x}, n = {n}: Python gives {expected}, the kernel {out}"
        outcome = "same"
    return outcome


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    totals = collections.Counter()
    for seed in range(first, first + count):
        outcome = compare(seed)
        if "\n" in outcome:
            print(f"seed {seed}\n{outcome}\n")
        totals["different" if "\n" in outcome else outcome] += 1
    print(dict(totals))
    sys.exit(totals["different"] > 0)

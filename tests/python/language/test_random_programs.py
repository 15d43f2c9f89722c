"""Random kernels against a NumPy model of the language. `python -m random_programs` runs more."""

import re

import numpy as np
import pytest

from random_programs import MismatchError, compare, dtypes, expected_of, generate, outcome
from random_programs.statements import FIRST_EXTENDED_SEED

EXTENDED_SEEDS = range(FIRST_EXTENDED_SEED, FIRST_EXTENDED_SEED + 200)


@pytest.mark.parametrize("seed", [*range(60), *EXTENDED_SEEDS[:20]])
def test_program_agrees_with_the_model(run, seed):
    program = generate(seed)
    compare(program, expected_of(program), outcome(program, run, large=seed % 3 > 0))


@pytest.mark.parametrize("name", ["round", "exp2", "expm1"])
def test_a_program_with_a_swapped_function_agrees_with_the_model(run, name):
    program = next(each for each in map(generate, range(1000, 2000)) if f"tw.{name}(" in each.text)
    compare(program, expected_of(program), outcome(program, run))


def test_a_seed_gives_one_program():
    first, second = generate(7), generate(7)
    assert str(first) == str(second) != str(generate(8))
    compare(
        first,
        expected_of(first),
        dict(zip(first.arrays(), expected_of(second).values(), strict=True)),
    )


def test_programs_cover_the_language():
    text = "".join(str(generate(seed)) for seed in [*range(300), *EXTENDED_SEEDS])
    functions = "sum mean max min argmax cumsum dot concat where load store accumulate atomic_add"
    forms = [
        *(rf"tw\.{name}\(" for name in [*functions.split(), "tiles", "grid", "steps", "static"]),
        *(rf": {dtype} \(" for dtype in dtypes.ALL),
        *(rf"\b{word}\b" for word in ["while", "else", "break", "continue", "reshape", "permute"]),
        *(rf"\.{name}\(" for name in ["scan", "sort", "topk", "bitcast", "stack"]),
        r"tw\.tiles\(tw\.span\(",  # a ragged loop
        "the same tensor",
        r"\(0, .*strides",  # an empty tensor
        r"strides \(-",
        r"strides \(0",
        r"\n +v\d+\[.*\] = ",  # assignment to part of a tile
    ]
    assert [form for form in forms if not re.search(form, text)] == []


@pytest.mark.parametrize("seed", range(20))
def test_one_wrong_bit_anywhere_is_a_mismatch(seed):
    program = generate(seed)
    expected = expected_of(program)
    rng = np.random.default_rng(seed)
    for array in program.arrays():
        actual = {other: memory.copy() for other, memory in expected.items()}
        numbers = np.flatnonzero(np.isfinite(dtypes.decode(expected[array], array.dtype)))
        bits = actual[array].view(f"u{actual[array].itemsize}")
        bits[rng.choice(numbers)] ^= 8 if array.ulps else 1
        with pytest.raises(MismatchError) as failure:
            compare(program, expected, actual)
        assert f"# seed {seed}, " in str(failure.value)
        assert program.text in str(failure.value)


def test_a_kernel_that_does_nothing_is_a_mismatch():
    caught = 0
    for program in map(generate, range(40)):
        try:
            compare(program, expected_of(program), outcome(program, lambda *arguments: None))
        except MismatchError:
            caught += 1
    # The others have empty outputs, or store under conditions that never hold.
    assert caught >= 28

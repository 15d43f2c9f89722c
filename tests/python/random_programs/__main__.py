"""From tests/python: python -m random_programs --first 0 --count 100 --targets avx2 baseline"""

import argparse
import os
import sys
import time

import emulation
from random_programs import BACK_ENDS, MismatchError, compare, expected_of, generate, outcome
from tilewright import _core


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m random_programs", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--budget", type=int, default=6, help="about how many loads and stores")
    targets = _core.cpu_targets()
    parser.add_argument("--targets", nargs="+", choices=targets, default=targets)
    usual = ["compiled", "checked", *(["emulated"] if emulation.is_available() else [])]
    parser.add_argument("--back-ends", nargs="+", choices=BACK_ENDS, default=usual)
    parser.add_argument("--rotate", action="store_true", help="run each program on one target")
    parser.add_argument("--show", action="store_true", help="print each program before it runs")
    return parser.parse_args()


def runs_of(seed, options):
    """Pairs of a back end and a CPU target. Only compiled code depends on the target."""
    targets = options.targets
    if options.rotate:
        targets = [targets[seed % len(targets)]]
    return [
        (back_end, target)
        for back_end in options.back_ends
        for target in (targets if back_end == "compiled" else targets[:1])
    ]


def main():
    options = parse_options()
    start, runs, compilations, failed = time.monotonic(), 0, 0, set()
    for seed in range(options.first, options.first + options.count):
        program = generate(seed, options.budget)
        if options.show:
            print(program, flush=True)
        expected = expected_of(program)
        for back_end, target in runs_of(seed, options):
            os.environ["TILEWRIGHT_CPU"] = target
            runs += 1
            compilations += back_end != "checked"
            try:
                compare(program, expected, outcome(program, BACK_ENDS[back_end], seed % 3 > 0))
            except MismatchError as error:
                failed.add(seed)
                print(f"# {back_end}, {target}\n{error}\n", flush=True)
    times = os.times()
    compiling = (times.children_user + times.children_system) / max(compilations, 1)
    print(
        f"{options.count} programs from seed {options.first}, budget {options.budget}, "
        f"{runs} runs ({', '.join(options.back_ends)}; {', '.join(options.targets)}): "
        f"{len(failed)} failed{f' {sorted(failed)}' if failed else ''}; "
        f"{compiling:.3f} s of C++ compiler each, {time.monotonic() - start:.0f} s in all"
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

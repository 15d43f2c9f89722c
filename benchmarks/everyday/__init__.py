"""Everyday kernels, written the obvious way, beside PyTorch's best eager call.

Both sides allocate their result. From the repository's root, `python -m benchmarks everyday` runs
them all, and EVERYDAY=softmax runs those whose label holds that word.
"""

import statistics

from benchmarks.everyday import attention, columns, elementwise, layouts, products, rows, scatters
from benchmarks.everyday.cases import compare


def kernels() -> None:
    modules = elementwise, rows, layouts, columns, scatters, products, attention
    gains = compare(case for module in modules for case in module.CASES)
    mean = statistics.geometric_mean(gains)
    print(f"\n{len(gains)} kernels: {mean:.2f}x in geometric mean, and {min(gains):.2f}x at worst.")

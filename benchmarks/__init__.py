"""Speed and memory beside the best peers. `make bench` runs these; they are never tests."""

import os

# A launch asks for huge pages, so the peers get them too. PyTorch reads this at its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# "quick" or "once", for the flags of those names. In the environment it reaches every process.
MODE = "TILEWRIGHT_BENCHMARK_MODE"

"""Speed beside the peers. `make bench` runs these; they are never tests."""

import os

# Triton reads this once, and torch.compile imports it. `make gpu-check` turns it off.
os.environ.setdefault("TRITON_INTERPRET", "1")

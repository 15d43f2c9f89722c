"""Speed beside the peers. `make bench` runs these; they are never tests."""

import os

# Triton reads this once, and torch.compile imports it.
os.environ["TRITON_INTERPRET"] = "1"

"""Speed beside the peers. `make bench` runs these; they are never tests."""

"""`@kernel`: a walk over a function's syntax tree that calls the C++ builder."""

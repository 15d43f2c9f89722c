"""`tw.operator`, which makes PyTorch operators from kernels."""

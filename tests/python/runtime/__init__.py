"""Compiling, caching, launching, tuning and exporting kernels."""

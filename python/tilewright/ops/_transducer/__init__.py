"""Transducer losses. The kernels are in src/ops/transducer; see docs/transducer.md."""

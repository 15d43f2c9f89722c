"""The operators and modules in `tilewright.ops` and `tilewright.nn`."""

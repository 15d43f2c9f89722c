"""`tilewright.offload`."""

"""The CUDA back end, and the emulated GPU that runs its code."""

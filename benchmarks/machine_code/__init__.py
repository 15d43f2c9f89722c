"""Our CUDA beside Triton's."""

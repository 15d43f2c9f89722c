"""What kernels compute, on every back end."""

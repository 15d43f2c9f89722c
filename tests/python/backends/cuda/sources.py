def stages_of(kernel, *arguments):
    """A kernel's CUDA without the prelude."""
    source = kernel.source(*arguments, target="cuda")
    return source[source.index("\nSTAGE(") :]

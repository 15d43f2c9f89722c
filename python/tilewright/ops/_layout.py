"""Views of tensors that an element-wise kernel can walk in memory order."""

from tilewright._torch import Tensor

_MAX_RANK = 8  # of a kernel's argument


def in_memory_order(*tensors: Tensor) -> list[Tensor]:
    """Views of tensors of one shape, with as few axes as their strides allow.

    The last tensor must be dense, and sets the order of the axes. A tensor is copied only if it
    would still have too many axes for a kernel.
    """
    for tensor in tensors:
        if not tensor.is_contiguous():
            break
    else:
        return [tensor.flatten() for tensor in tensors]

    output = tensors[-1]
    order = sorted(range(output.ndim), key=output.stride, reverse=True)
    shape: list[int] = []
    outer = None
    for axis in order:
        size = output.shape[axis]
        if size == 1:
            continue
        if outer is not None and all(t.stride(outer) == t.stride(axis) * size for t in tensors):
            shape[-1] *= size
        else:
            shape.append(size)
        outer = axis
    return [t.permute(order).reshape(shape if len(shape) <= _MAX_RANK else -1) for t in tensors]

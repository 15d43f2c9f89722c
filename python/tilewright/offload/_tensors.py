"""What the offloader asks about a saved tensor."""

import gc

from tilewright._torch import Tensor, torch


def is_plain(tensor: Tensor) -> bool:
    """Whether it is no more than a strided view of a storage in CPU or CUDA memory."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
        and not torch._is_functional_tensor(tensor)
    )


def identity(tensor: Tensor) -> int:
    """Of a plain tensor's storage. Unlike its address, it is unique while the storage lives."""
    return int(tensor.untyped_storage()._cdata)


def root(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_weight_copy(tensor: Tensor) -> bool:
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return False
    return isinstance(getattr(node.next_functions[0][0], "variable", None), torch.nn.Parameter)


def rough_bytes(tensor: Tensor) -> int:
    """For a tensor that is not plain."""
    is_sparse = type(tensor) is Tensor and "sparse" in str(tensor.layout)
    return (tensor._nnz() if is_sparse else tensor.numel()) * tensor.element_size()


def hollow(tensor: Tensor) -> Tensor:
    """An empty tensor that shares `tensor`'s version counter, and does not keep its memory."""
    shell = tensor.detach()
    shell.data = tensor.new_empty(0)
    return shell


def describe(tensor: Tensor) -> str:
    """As in "float32 (4, 768) from TanhBackward0"."""
    shape = "nested" if tensor.is_nested else tuple(tensor.shape)
    node = root(tensor).grad_fn
    source = "" if node is None else f" from {node.name()}"
    return f"{str(tensor.dtype).removeprefix('torch.')} {shape}{source}"


def name_in_a_module(tensor: Tensor) -> str | None:
    """As in "parameter 'layers.0.weight'". Hooks see no modules, so this searches the heap."""
    if not is_plain(tensor):
        return None
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module._modules.values()}
    wanted, names = identity(tensor), []
    for model in (module for module in modules if id(module) not in children):
        for kind, named in ("parameter", model.named_parameters), ("buffer", model.named_buffers):
            for name, other in named():
                if is_plain(other) and identity(other) == wanted:
                    # Several may share one flat storage: take the last to start before it.
                    distance = tensor.data_ptr() - other.data_ptr()
                    names.append((distance < 0, distance, f"{kind} {name!r}"))
    return min(names)[-1] if names else None

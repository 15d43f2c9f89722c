"""Names of saved tensors, for reports and errors."""

import gc

from tilewright._torch import Tensor, torch
from tilewright._torch_private.aliases import is_plain
from tilewright._torch_private.storages import identity


class Description:
    """Text such as "float32 (4, 768) from TanhBackward0", which is formatted only when needed."""

    __slots__ = ("_dtype", "_shape", "_source")

    def __init__(self, tensor: Tensor, source: str | None) -> None:
        self._dtype, self._source = tensor.dtype, source
        self._shape = None if tensor.is_nested else tensor.shape

    def __str__(self) -> str:
        shape = "nested" if self._shape is None else tuple(self._shape)
        source = f" from {self._source}" if self._source else ""
        return f"{str(self._dtype).removeprefix('torch.')} {shape}{source}"


def name_in_a_module(tensor: Tensor) -> str | None:
    """As in "parameter 'layers.0.weight'". Hooks see no modules, so this searches the heap."""
    if not is_plain(tensor):
        return None
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    modules = [module for module in modules if "training" in vars(module)]
    children = {id(child) for module in modules for child in module.children()}
    wanted, names = identity(tensor), []
    for model in (module for module in modules if id(module) not in children):
        for kind, named in ("parameter", model.named_parameters), ("buffer", model.named_buffers):
            for name, other in named():
                if is_plain(other) and identity(other) == wanted:
                    # If they share a flat storage, take the last that starts at or before `tensor`.
                    distance = tensor.data_ptr() - other.data_ptr()
                    names.append((distance < 0, distance, f"{kind} {name!r}"))
    return min(names)[-1] if names else None

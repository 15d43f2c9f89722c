"""PyTorch, for the modules that need it, or an error that says how to get it."""

_INSTALL = "pip install 'tilewright[torch]'"

try:
    import torch
    from torch import Tensor
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        f"this part of Tilewright needs PyTorch, which is not installed: {_INSTALL}", name="torch"
    ) from None

if torch.__version__ < "2.10.0.dev0":  # a TorchVersion, which compares as a version
    raise ImportError(
        f"Tilewright needs PyTorch 2.10 or later, not {torch.__version__}: {_INSTALL}", name="torch"
    )

__all__ = ["Tensor", "torch"]

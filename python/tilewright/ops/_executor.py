"""PyTorch's allocator and matrix products, for the drivers in C++. See src/ops/executor.h."""

from collections.abc import Sequence

from tilewright._torch import Tensor, torch


class Executor:
    """Allocates on the device of `like`."""

    def __init__(self, like: Tensor) -> None:
        self._like = like

    def on_gpu(self) -> bool:
        return not self._like.is_cpu

    def threads(self) -> int:
        return torch.get_num_threads()

    def empty(self, dtype: str, shape: Sequence[int]) -> Tensor:
        return self._like.new_empty(shape, dtype=getattr(torch, dtype))

    def empty_like(self, array: Tensor) -> Tensor:
        return torch.empty_like(array)

    def from_values(self, values: Sequence[int]) -> Tensor:
        """Fills a new vector on the device, an entry at a time.

        A copy from the host would wait for a GPU, and a CUDA graph cannot record it. A cached
        vector could lie in a graph's memory pool, which reuses all but inputs and outputs.
        """
        array = self.empty("int64", [len(values)])
        for entry, value in zip(array.unbind(), values, strict=True):
            entry.fill_(value)
        return array

    def prefix_sums(self, array: Tensor) -> Tensor:
        return torch.nn.functional.pad(array, (1, 0)).cumsum_(0)

    def add_rows(self, matrix: Tensor, total: Tensor) -> None:
        total += matrix.sum(0, dtype=total.dtype)

    def multiply(self, a: Tensor, b: Tensor, c: Tensor, accumulate: bool) -> None:
        """Only a `c` that accumulates may be wider than `a` and `b`."""
        if not accumulate:
            torch.mm(a, b, out=c)
        elif a.dtype == c.dtype:
            c.addmm_(a, b)
        elif c.is_cpu:  # where mm has no out_dtype
            c.addmm_(a.to(c.dtype), b.to(c.dtype))
        else:
            c += torch.mm(a, b, out_dtype=c.dtype)

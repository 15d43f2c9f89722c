"""PyTorch's allocator and matrix products, for the drivers in C++. See src/ops/executor.h."""

from collections.abc import Sequence

from tilewright._torch import Tensor, torch

_PIECE = 2048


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
        """On a GPU `a` and `b` have one type, and only a `c` that accumulates may be wider."""
        if a.dtype == b.dtype == c.dtype and accumulate:
            c.addmm_(a, b)
        elif a.dtype == b.dtype == c.dtype:
            torch.mm(a, b, out=c)
        elif c.is_cpu:  # where mm has no out_dtype
            _add_converted_product(a, b, c if accumulate else c.zero_())
        else:
            c += torch.mm(a, b, out_dtype=c.dtype)


def _add_converted_product(a: Tensor, b: Tensor, c: Tensor) -> None:
    """Converts the operands in pieces, since one of them may be a model's largest weight."""
    for left, right in zip(torch.split(a, _PIECE, 1), torch.split(b, _PIECE), strict=True):
        right = right.to(c.dtype)
        for rows, sums in zip(torch.split(left, _PIECE), torch.split(c, _PIECE), strict=True):
            sums.addmm_(rows.to(c.dtype), right)

"""A call that is put off, and the means of making it later with the same result."""

import contextlib
import weakref
from collections.abc import Callable, Iterator

from tilewright._errors import StaleTensorError
from tilewright._torch import Tensor, torch
from tilewright._torch_private import dispatcher, launches, modules, version_counters


def is_eager(*tensors: object) -> bool:
    """Whether these are ordinary tensors that no tracer, transform or forward-mode AD follows."""
    found = [x for x in tensors if isinstance(x, Tensor) and modules.is_ordinary(x)]
    return (
        len(found) == len(tensors)
        and dispatcher.is_plain_but_for_modes(found)
        and not launches.is_traced()
        and not dispatcher.any_has_tangent(found)
    )


class Modes:
    """Grad mode and autocast, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device.type
        self.has_grad = torch.is_grad_enabled()
        is_cast = torch.is_autocast_enabled(device.type)
        self.autocast = torch.get_autocast_dtype(device.type) if is_cast else None

    def autocasting(self) -> torch.autocast:
        return torch.autocast(self._device, self.autocast, enabled=self.autocast is not None)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.set_grad_enabled(self.has_grad), self.autocasting():
            yield


class Source:
    """`function(*tensors)`, where `name` says what it gives."""

    def __init__(self, name: str, function: Callable[..., Tensor], *tensors: Tensor) -> None:
        self.name, self.function = name, function
        self.device = tensors[0].device
        self.modes = Modes(self.device)
        #: Whether a fused operator has used the result without computing it.
        self.is_fused = False
        #: The function for which the result was computed after all.
        self.needed_by: str | None = None
        self._tensors = list(tensors)
        self._versions = version_counters.versions(tensors)
        self._require_grad = [each.requires_grad for each in tensors]
        self._samples: list[Tensor] = []

    def tensors(self, *, thorough: bool = False) -> list[Tensor]:
        """The arguments, unchanged. Comparing values is `thorough`, and waits for a GPU."""
        if version_counters.versions(self._tensors) != self._versions or not all(
            _has_memory(tensor) and (not thorough or _has_bits(_sample_of(tensor), sample))
            for tensor, sample in zip(self._tensors, self._samples, strict=False)
        ):
            raise StaleTensorError(
                f"a patched model computes {self.name} when they are first used, but the weights "
                "or their input have changed since the call; use them before that change, or "
                "keep them with `.detach()`"
            )
        return list(map(self._as_at_call, self._tensors, self._require_grad))

    def _as_at_call(self, tensor: Tensor, requires_grad: bool) -> Tensor:
        """A weight may have been frozen or unfrozen since."""
        if tensor.requires_grad == requires_grad or not self.modes.has_grad:
            return tensor
        if not requires_grad:
            return tensor.detach()
        with self.modes.restored():
            alias = tensor.requires_grad_().view_as(tensor)
        tensor.requires_grad_(False)
        return alias

    def follow_weights(self, first: int) -> object:
        """Keeps the weights, which are the tensors from `first` on, while the result is alive.

        They are copied when they get a gradient, since an optimizer will then change them. Other
        changes are noticed, by a sample where `.data` or a fused optimizer hides them.
        """
        lease = _Lease()
        source = weakref.ref(self)

        def copy(_: Tensor) -> None:
            if alive := source():
                alive._copy_weights(first)

        self._samples = [_sample_of(each).clone() for each in self._tensors]
        for weight in self._tensors[first:]:
            if weight.requires_grad and weight.is_leaf:
                weakref.finalize(lease, weight.register_hook(copy).remove)  # type: ignore[no-untyped-call]
        return lease

    def _copy_weights(self, first: int) -> None:
        for i, weight in enumerate(self._tensors[first:], first):
            is_current = version_counters.edit_count(weight) == self._versions[i]
            if weight.requires_grad and weight.is_leaf and is_current and _has_memory(weight):
                with self.modes.restored():
                    self._tensors[i] = weight.clone()
                self._versions[i] = version_counters.edit_count(self._tensors[i])


class _Lease:
    """The hooks on the weights last as long as this object."""


def _has_memory(weight: Tensor) -> bool:
    """FSDP frees a gathered weight, and leaves its shape."""
    return weight.untyped_storage().nbytes() > 0 or weight.numel() == 0


def _sample_of(x: Tensor) -> Tensor:
    """At most 64 rows of a matrix, or 8 places along each leading axis of a batch."""
    most = 64 if x.ndim <= 2 else 8
    return x.detach()[tuple(slice(None, None, size // most + 1) for size in x.shape[:-1])]


def _has_bits(a: Tensor, b: Tensor) -> bool:
    alike = (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    return alike and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)

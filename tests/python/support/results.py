"""The results of a kernel that returns tensors, from whichever back end `run` stands for."""

import pytest
import torch

import emulation
import tilewright as tw
from emulation.tensors import Foreign
from support import aarch64


class _Namespace:
    """As much of the array API as the launcher needs. New memory holds a value that shows."""

    __name__ = "emulated"

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, shape, dtype, device):
        return _Emulated(torch.full(shape, 77).to(dtype))


class _Emulated(Foreign):
    device = None
    namespace = _Namespace()

    def __init__(self, tensor):
        super().__init__(tensor.detach() if torch.is_tensor(tensor) else tensor, 0)
        self.shape = tensor.shape
        emulation.double().kept.append(self._tensor)

    def __array_namespace__(self):
        return self.namespace


def _mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(change, each) for each in value)
    if isinstance(value, dict):
        return {name: _mapped(change, each) for name, each in value.items()}
    return change(value) if hasattr(value, "__dlpack__") else value


def on_emulator(kernel, /, *args, **kwargs):
    try:
        results = kernel(*_mapped(_Emulated, args), **_mapped(_Emulated, kwargs))
        tw.synchronize()
    finally:
        emulation.double().forget_tensors()
        emulation.double().check()
    return _mapped(lambda result: result._tensor, results)


def on_gpu(kernel, /, *args, **kwargs):
    args, kwargs = _mapped(
        lambda x: (x.detach() if torch.is_tensor(x) else torch.tensor(x.copy())).cuda(),
        (args, kwargs),
    )
    return _mapped(torch.Tensor.cpu, kernel(*args, **kwargs))


def on_checker(kernel, /, *args, **kwargs):
    report = kernel.check(*args, **kwargs)
    # Working memory may stay unwritten, but a result would hold anything there.
    assert not [name for name in report.unwritten if not name.startswith(("tape", "lanes"))]
    return report.results


def results_of(run, kernel, /, *args, **kwargs):
    if run is aarch64.run:
        pytest.skip("exported C is given its outputs")
    call = {tw.Kernel.check: on_checker, emulation.run: on_emulator}.get(run, run)
    with torch.no_grad():
        return (on_gpu if run is emulation.run_on_real_gpu else call)(kernel, *args, **kwargs)

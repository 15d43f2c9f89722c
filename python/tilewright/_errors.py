"""The exceptions that Tilewright raises."""


class Error(Exception):
    """The base of every error that the caller can fix."""


class KernelError(Error):
    """A mistake in a kernel. The message shows the line and says how to fix it."""


class ArgumentError(Error, ValueError):
    """An argument, or the data in it, is not what the kernel or function needs."""


class CheckError(Error):
    """A mistake that `check` has found in what a kernel does: a race, a deadlock, a wrong value."""


class StaleTensorError(Error, RuntimeError):
    """A tensor that backward needs has changed since forward saved it."""


class ScheduleError(Error):
    """A pipeline schedule, or a request for one, that cannot work."""


class InternalError(Exception):
    """A bug in Tilewright. It is not an `Error`, so that handlers for bad input do not hide it."""


class MismatchError(KernelError, ArgumentError):
    """A mistake that may lie in the kernel or in the call, such as two indices for a vector."""


class RefusedError(CheckError, ArgumentError):
    """Raised by `check` for arguments that a plain call would have refused."""


class NeedsConstantError(KernelError):
    """A run-time value where a constant is needed. Unrolling a loop may cure it."""

    # The tile at fault, if it is known. Only a loop that computes it is worth unrolling.
    value: object = None


for _public in (Error, *Error.__subclasses__(), InternalError):
    _public.__module__ = "tilewright"

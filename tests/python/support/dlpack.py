"""Reads tensors' addresses and layouts through DLPack, for tests that emulate another machine."""

import ctypes


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32),
        ("number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )

    def span(self):
        """The address of the tensor's lowest byte, and the address after its highest."""
        size = dense = self.bits // 8
        begin = end = self.data + self.offset
        for axis in reversed(range(self.rank)):
            if self.shape[axis] == 0:
                return begin, begin
            reach = (self.shape[axis] - 1) * (self.strides[axis] * size if self.strides else dense)
            begin, end = begin + min(reach, 0), end + max(reach, 0)
            dense *= self.shape[axis]
        return begin, end + size


def _python_api(name, result, *parameters):
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_name_of = _python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
pointer_in = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
new_capsule = _python_api(
    "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)


def export(tensor, max_version=(1, 0)):
    """The tensor's DLPack capsule, and the DLTensor inside the capsule."""
    try:
        capsule = tensor.__dlpack__(max_version=max_version)
    except TypeError:
        capsule = tensor.__dlpack__()
    name = _name_of(capsule)
    header = 32 if name == b"dltensor_versioned" else 0
    return capsule, DLTensor.from_address(pointer_in(capsule, name) + header)


def is_torch(value):
    return any(base.__module__ == "torch" for base in type(value).__mro__)


def each_tensor(value, change):
    if type(value) in (list, tuple) and any(hasattr(type(each), "__dlpack__") for each in value):
        return [each_tensor(each, change) for each in value]
    return change(value) if hasattr(type(value), "__dlpack__") else value


def describe(tensor):
    return export(tensor.detach() if is_torch(tensor) else tensor)


def regions_of(*values):
    """The disjoint ranges of addresses that the tensors among `values` cover."""
    exports, regions = [], []
    for value in values:
        each_tensor(value, lambda tensor: exports.append(describe(tensor)))
    for begin, end in sorted(description.span() for _, description in exports):
        if regions and begin < regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], end)
        elif begin < end:
            regions.append([begin, end])
    return regions

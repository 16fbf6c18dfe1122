"""DLPack's structures, for tests that play the part of a producer."""

import ctypes
from ctypes import c_char_p, c_int, c_int32, c_uint32, c_uint64, c_void_p, py_object

CUDA, CUDA_HOST, METAL, ROCM_HOST, CUDA_MANAGED = 2, 3, 8, 11, 13


class Description(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", c_uint32),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Description),
    )


Export = ctypes.PYFUNCTYPE(c_int, py_object, ctypes.POINTER(ctypes.POINTER(Versioned)))
Describe = ctypes.PYFUNCTYPE(c_int, py_object, ctypes.POINTER(Description))


class Exchange(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("previous", c_void_p),
        ("allocate", c_void_p),
        ("export", Export),
        ("adopt", c_void_p),
        ("describe", Describe),
        ("current_stream", c_void_p),
    )

    NAME = b"dlpack_exchange_api"

    def capsule(self):
        new = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)
        return new(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(self), self.NAME, None)


def content(capsule, kind=Versioned):
    name = b"dltensor_versioned" if kind is Versioned else Exchange.NAME
    get = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)
    return kind.from_address(get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))

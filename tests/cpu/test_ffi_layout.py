"""The ctypes structures against the header that jaxlib ships."""

import ctypes
import re

import pytest

from jblas.lowering.cpu import ffi

HEADER = re.sub(r"//.*", "", ffi.header_path().read_text())
BODIES = dict(re.findall(r"struct XLA_FFI_(\w+) \{(.*?)\}", HEADER, re.DOTALL))
# It was renamed in version 0.4.
BASE = "InternalExtension" if "InternalExtension" in BODIES else "Extension_Base"
SCALARS = {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64}


def from_header(name):
    fields = []
    body = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", BODIES[name])
    for kind, field in re.findall(r"([\w*]+) (\w+);", body):
        inner = kind.removeprefix("XLA_FFI_")
        if kind.endswith("*"):
            fields.append((field, ctypes.c_void_p))
        elif inner in BODIES:
            fields.append((field, from_header(inner)))
        else:  # Everything else is an int, a uint32 or an enum.
            fields.append((field, SCALARS.get(kind, ctypes.c_int)))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


@pytest.mark.parametrize("name", [name for name, x in vars(ffi).items() if hasattr(x, "_fields_")])
def test_offsets(name):
    ours, theirs = getattr(ffi, name), from_header(BASE if name == "Extension" else name)
    for field, _ in ours._fields_:
        if not field.startswith("unused"):
            mine, wanted = getattr(ours, field), getattr(theirs, field)
            assert (field, mine.offset, mine.size) == (field, wanted.offset, wanted.size)
    if name.endswith("_Args"):
        assert ctypes.sizeof(ours) == ctypes.sizeof(theirs)


def test_constants():
    assert f"XLA_FFI_Extension_Metadata = {ffi.METADATA_EXTENSION}," in HEADER
    assert ffi.version() >= (ffi.MAJOR_VERSION, ffi.FIRST_MINOR_VERSION)

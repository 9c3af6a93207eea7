"""The parts of XLA's FFI (`xla/ffi/api/c_api.h`) that the runtime uses, with the same names."""

import ctypes
import functools
import pathlib
import re
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_void_p

import jax

# The layouts below are tested against the headers of these versions. A minor version only appends.
MAJOR_VERSION, FIRST_MINOR_VERSION = 0, 3
METADATA_EXTENSION = 1

_HEADER = [("struct_size", c_size_t), ("extension_start", c_void_p)]


def _struct(name: str, *fields: tuple[str, type]) -> type[ctypes.Structure]:
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _pointers(*names: str) -> list[tuple[str, type]]:
    return [(name, c_void_p) for name in names]


Api_Version = _struct("Api_Version", *_HEADER, ("major_version", c_int), ("minor_version", c_int))
Metadata = _struct(
    "Metadata", ("struct_size", c_size_t), ("api_version", Api_Version), ("traits", c_uint32)
)
Extension = _struct("Extension", ("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))
Metadata_Extension = _struct(
    "Metadata_Extension", ("extension_base", Extension), ("metadata", c_void_p)
)
Buffer = _struct("Buffer", *_HEADER, ("dtype", c_int), ("data", c_void_p))
Array = _struct("Array", ("dtype", c_int), ("size", c_size_t), ("data", c_void_p))
Args = _struct("Args", *_HEADER, ("size", c_int64), *_pointers("types", "args"))
Rets = _struct("Rets", *_HEADER, ("size", c_int64), *_pointers("types", "rets"))
Attrs = _struct("Attrs", *_HEADER, ("size", c_int64), *_pointers("types", "names", "attrs"))
CallFrame = _struct(
    "CallFrame",
    *_HEADER,
    *_pointers("api", "ctx"),
    ("stage", c_int),
    ("args", Args),
    ("rets", Rets),
    ("attrs", Attrs),
)
ThreadPool_Schedule_Args = _struct(
    "ThreadPool_Schedule_Args", *_HEADER, *_pointers("ctx", "task", "data")
)
ThreadPool_NumThreads_Args = _struct(
    "ThreadPool_NumThreads_Args", *_HEADER, *_pointers("ctx", "num_threads")
)
Error_Destroy_Args = _struct("Error_Destroy_Args", *_HEADER, ("error", c_void_p))
Api = _struct(
    "Api",
    *_HEADER,
    ("api_version", Api_Version),
    ("unused_before_destroy", c_void_p * 3),
    ("XLA_FFI_Error_Destroy", c_void_p),
    ("unused_before_pool", c_void_p * 8),
    *_pointers("XLA_FFI_ThreadPool_Schedule", "XLA_FFI_ThreadPool_NumThreads"),
)


def header_path() -> pathlib.Path:
    return pathlib.Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")


@functools.cache
def version() -> tuple[int, int]:
    """The FFI version of the installed jaxlib."""
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header_path().read_text()))
    return int(found["MAJOR"]), int(found["MINOR"])

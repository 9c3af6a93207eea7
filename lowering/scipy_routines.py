"""Finds the Fortran routines of the BLAS and LAPACK that SciPy uses."""

import ctypes

# The library's integers are 32-bit.
LARGEST_SIZE = 2**31 - 1


def address_of(name: str) -> int | None:
    """The address of a routine such as "sgemm", all of whose arguments are pointers."""
    # This takes as long as a first compilation, so it waits for the first use.
    from scipy.linalg import cython_blas, cython_lapack

    exports = [vars(module)["__pyx_capi__"] for module in (cython_blas, cython_lapack)]
    capsule = next((found[name] for found in exports if name in found), None)
    if capsule is None:
        return None
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)

"""aclblas and aclblasLt under their C names, for porting line by line. `aclblas.pyi` lists them.

A function takes C's arguments and returns the status. One that creates or gets something takes no
output pointer, and returns `(status, value)`.
"""

from jblas.handle.vendors.huawei import names

globals().update(_names := names())
__all__ = list(_names)

"""The imperative API: cuBLAS's calls, on column-major buffers that they change in place."""

"""`python -m jblas bench`: times jblas beside the best that JAX and OpenBLAS offer."""

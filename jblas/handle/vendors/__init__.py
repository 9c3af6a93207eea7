"""The handle API under the C names and integers of cuBLAS and of aclblas."""

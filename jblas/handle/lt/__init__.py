"""The matmul and the matrix transform of cuBLASLt and aclblasLt, in neither vendor's integers."""

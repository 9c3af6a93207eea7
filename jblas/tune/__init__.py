"""`python -m jblas tune`: finds the kernels that are right on this device and beat XLA."""

"""`python -m jblas check`: verifies every kernel that the present device can run."""

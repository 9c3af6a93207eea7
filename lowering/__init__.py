"""How each routine runs fast: the choice of kernel, and the kernels of each platform."""

"""The map, reduce, matvec and solve kernels, written once for GPUs and TPUs."""

"""Dense layers that dispatch to the CPU kernels, the Triton kernels or PyTorch."""

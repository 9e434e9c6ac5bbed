"""The GPU kernels of the compiled path."""

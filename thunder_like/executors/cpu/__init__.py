"""The CPU executor: fused, vectorised and multithreaded kernels, with no C compiler."""

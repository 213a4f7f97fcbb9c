"""What the fuser, products and convolutions build their kernels from."""

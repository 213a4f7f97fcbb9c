"""What users call to see what was compiled, to find a fault, and to plug into `torch.compile`."""

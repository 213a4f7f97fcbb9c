"""Torch calls and the properties of tensors, which become lines of the trace."""

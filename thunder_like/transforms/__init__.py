"""Passes from trace to trace."""

"""Compiled code as data: plans of buffers and launches, and what reads them. It knows no target."""

"""Regions of pointwise operators, views and reductions, from prims to loops to LLVM IR."""

"""Rewrites for speed, which any executor may list among its passes."""

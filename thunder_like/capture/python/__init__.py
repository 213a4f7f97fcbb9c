"""Python's calls, attributes, operators and containers, carried out on guarded values."""

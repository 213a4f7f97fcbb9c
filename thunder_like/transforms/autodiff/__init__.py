"""The gradient of a trace, and its split into a forward and backwards."""

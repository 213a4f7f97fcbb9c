"""Traces a model's repeated layers without interpreting each of them. Start at `script.py`."""

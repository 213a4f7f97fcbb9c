"""Takes writes and aliasing out of a trace, and puts them back."""

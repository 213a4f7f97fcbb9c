"""The values that NumPy's functions give, in terms of torch.

A rule takes the probe and then NumPy's own parameters, with a tensor for each array. It leaves out
those that it cannot follow, and ignores those, such as `dtype` and `order`, that the probe settles.
"""

from thunder_like.capture.numpy.rules import elementwise, indexing, reductions, shapes  # noqa: F401
from thunder_like.capture.numpy.rules.table import CONSTRUCTORS, RULES, WRITING

__all__ = ["CONSTRUCTORS", "RULES", "WRITING"]

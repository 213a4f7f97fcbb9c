"""Built-in functions written in Python, so that the tracer can step through them.

A break can leave one of these frames half done, so each must also be right when run natively.
"""

from thunder_like.capture.polyfills import iterators, protocols, torch_parts, updates
from thunder_like.interpreter import machine, semantics

NAMESPACES = frozenset(id(vars(module)) for module in (iterators, protocols, torch_parts, updates))
# Our own helpers never change, so they leave no guards.
OWN_NAMESPACES = NAMESPACES | {id(vars(module)) for module in (semantics, machine)}

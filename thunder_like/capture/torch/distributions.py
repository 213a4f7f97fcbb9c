"""What `torch.distributions` needs in order to be traced as it is written."""

from typing import Any

from thunder_like import torch_internals
from thunder_like.capture.handlers import handles
from thunder_like.capture.tracer import Tracer


@handles(torch_internals.LazyPropertyOfClass)
def _lazy_property(tracer: Tracer, function: Any) -> Any:
    """Validation makes one of these only to ask what kind of attribute a parameter is."""
    found = torch_internals.LazyPropertyOfClass(function)
    tracer.unbuildable[id(found)] = "a property outlives the trace"
    return found

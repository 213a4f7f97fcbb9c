"""A stand-in for CUDA's graphs on simulated tensors. Like a real one, it is bound to memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cuda.simulation import Simulated


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator._schema.is_mutable:
            self.overwritten.append((args[0].host, args[0].host.clone()))
        results = operator(*args, **kwargs or {})
        if not operator.is_view and any(type(x) is Simulated for x in tree_leaves(results)):
            call = args, kwargs or {}, results  # it holds their memory, and not the objects
            self.calls.append(
                (operator, *tree_map_only(Simulated, lambda x: Simulated(x.host), call))
            )
        return results


class SimulatedDriver:
    def __init__(self, stream):
        pass

    @staticmethod
    def current_stream(device):
        return "the stream"

    def record(self, work):
        """Recording runs no kernel, so writes are undone and results are left spoilt."""
        with _Recorder() as recorder, torch.random.fork_rng([]):
            results = work()
        for host, old in reversed(recorder.overwritten):
            host.copy_(old)
        for operator, _, _, made in recorder.calls:
            for x in () if operator._schema.is_mutable else tree_leaves(made):
                x.host.fill_(1)

        def replay():
            for operator, args, kwargs, made in recorder.calls:
                again = operator(*args, **kwargs)
                for old, new in zip(tree_leaves(made), tree_leaves(again), strict=True):
                    old.host.copy_(new.host)

        return replay, results

from tests.cuda.simulation import simulated_gpu

__all__ = ["simulated_gpu"]

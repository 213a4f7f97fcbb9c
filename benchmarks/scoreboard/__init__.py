"""Ten workloads, each under eager, torch.compile and thunder_like."""

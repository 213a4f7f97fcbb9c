"""The segment cache, the compilation pipeline and the bridge to torch's autograd."""

"""From a region to the stages that a target turns into kernels. It knows no target."""

"""The executors, the chain that lets them claim lines, and the partitioner they share."""

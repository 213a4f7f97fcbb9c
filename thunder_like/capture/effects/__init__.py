"""Outside state as the segment sees it: reads are guarded, and writes are put aside."""

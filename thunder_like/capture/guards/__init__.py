"""What a segment has read, and the prologue that checks it on each later call."""

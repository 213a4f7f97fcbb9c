"""Speed, memory and compile time. See docs/performance.md."""

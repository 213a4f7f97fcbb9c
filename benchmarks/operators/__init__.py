"""The operators that real models call, and a benchmark that replays them."""

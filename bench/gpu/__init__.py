"""The checks of ./dev gpu, which docs/gpu.md describes."""

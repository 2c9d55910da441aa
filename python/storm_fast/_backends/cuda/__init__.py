"""The CUDA backend: generates kernels from the engine's plans and launches them through CuPy.

The step loop, safeguards, projections and reductions are in `source/`. CuPy is imported lazily.
"""

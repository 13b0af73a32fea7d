"""Simulated times of GPU kernels, from their machine code. No card has checked them.

Trust the ranking of two tiles more than a total. `python -m benchmarks.simulator --help` has the
command.
"""

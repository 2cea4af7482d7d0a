"""The parts of benchmark_models.py."""

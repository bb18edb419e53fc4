"""Seeded whole programs, beside PyTorch's CPU. `python tests/random_programs --help` says how."""

"""Random kernels, each run by a NumPy model of the language and by every back end."""

from random_programs.comparison import BACK_ENDS, MismatchError, compare, expected_of, outcome
from random_programs.statements import generate

__all__ = ["BACK_ENDS", "MismatchError", "compare", "expected_of", "generate", "outcome"]

"""The schedule fuzzer: random steps on random programs, compared with the unscheduled program.

`writer` and `programs` make the classic programs. `arrays`, `variations`, `operators` and
`memory_programs` add views, pointers, calls and effects. `survey` and `choices` pick steps,
`reference` compares results, and `runner` shrinks what fails. A seed fixes the program and steps.
"""

from support.fuzz.memory_programs import random_memory_program
from support.fuzz.programs import random_program
from support.fuzz.reference import Reference
from support.fuzz.runner import Failure, Outcome, fuzz

__all__ = ["Failure", "Outcome", "Reference", "fuzz", "random_memory_program", "random_program"]

"""The only interface to isl. Every request runs under a quota of isl's operations.

`find_point` answers the questions of the other analyses. The other modules are the polyhedral model
of a loop nest. They import isl at once, so import them only where a nest is modelled.
"""

from tensorir.analysis.polyhedra.points import Point, find_point

__all__ = ["Point", "find_point"]

"""Which tensorir this process runs."""

import time

__version__ = "0.1.0"
IMPORTED_AT = time.time_ns()  # The cache is not used if the source has changed since.

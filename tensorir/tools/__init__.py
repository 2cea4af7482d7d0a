"""Front ends: checks, measurements, the report page and the command line."""

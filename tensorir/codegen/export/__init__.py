"""Export a built module as a file that C can link, with no dependence on Python or tensorir."""

from tensorir.codegen.export.library import export_library

__all__ = ["export_library"]

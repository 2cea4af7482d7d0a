"""`sch.report`: a page that steps through a schedule."""

from tensorir.tools.report.page import write_report

__all__ = ["write_report"]

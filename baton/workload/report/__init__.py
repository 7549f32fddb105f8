"""A result as one HTML page, with no script and nothing to fetch."""

from baton.workload.report.page import render_report

__all__ = ["render_report"]

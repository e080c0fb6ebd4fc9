"""Readers -> evidence -> verdict -> report. Imports no torch.

`Report.of(gather(paths))` judges saved files. A monitor builds an `Evidence` from its own records instead.
"""

from unstall.diagnose.evidence import Evidence
from unstall.diagnose.gathering import gather
from unstall.diagnose.report import Report
from unstall.diagnose.verdict import Kind

__all__ = ["Evidence", "Kind", "Report", "gather"]

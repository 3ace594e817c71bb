"""Reviewed agent skills, which are staged as snapshots and approved by digest."""

from ._skill import Finding, Skill
from ._store import Skills

__all__ = ["Finding", "Skill", "Skills"]

"""Coding-agent programs as providers. To add one, subclass `Program` and give it a catalog row."""

from .program import Program
from .provider import ProgramProvider

__all__ = ["Program", "ProgramProvider"]

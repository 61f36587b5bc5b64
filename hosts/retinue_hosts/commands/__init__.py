"""Slash commands over an agent, for any user interface. See docs/adopting.md."""

from .dispatcher import Commands
from .outcomes import CommandError, CommandResult

__all__ = ["CommandError", "CommandResult", "Commands"]

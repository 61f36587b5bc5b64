"""What the model reads besides the conversation, and how a long conversation is kept in bounds."""

# The turn loop imports this package, so these three must never import the loop or the agent.
from .complexity import Complexity, PlanReminder, estimate_complexity
from .editor import EditorContext
from .instructions import Instructions

__all__ = ["Complexity", "EditorContext", "Instructions", "PlanReminder", "estimate_complexity"]

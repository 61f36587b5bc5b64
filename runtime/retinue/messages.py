"""The parts of a `Message`, for reading a history or building one."""

from retinue_providers.messages import Native, Text, Thinking, ToolCall, ToolResult

__all__ = ["Native", "Text", "Thinking", "ToolCall", "ToolResult"]

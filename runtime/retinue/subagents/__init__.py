"""Subagents: their definitions, the tools by which a model delegates, and fan-out."""

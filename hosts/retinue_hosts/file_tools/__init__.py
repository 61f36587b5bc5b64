"""Tools over one folder. All but the shell are confined to it, symbolic links included."""

from .reading import read_tools
from .shell import shell_tool
from .writing import write_tools

__all__ = ["read_tools", "shell_tool", "write_tools"]

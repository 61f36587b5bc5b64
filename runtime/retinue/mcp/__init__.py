"""Tools from Model Context Protocol servers. Connecting needs the `mcp` extra."""

from .config import load_mcp_servers
from .server import McpServer

__all__ = ["McpServer", "load_mcp_servers"]

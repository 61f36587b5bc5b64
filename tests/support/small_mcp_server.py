"""An MCP server with the older handshake and no SDK, which starts at once. Stdio only."""

import json
import os
import sys
import time

TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("pid", "read", "erase")]

for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    match request["method"]:
        case "initialize":
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "small", "version": "1"},
            }
            answer = {"result": result}
        case "tools/list":
            answer = {"result": {"tools": TOOLS}}
        case "tools/call":
            name = request["params"]["name"]
            text = str(os.getpid()) if name == "pid" else f"{name} ran"
            answer = {"result": {"content": [{"type": "text", "text": text}]}}
        case _:
            answer = {"error": {"code": -32601, "message": "Method not found"}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)

if "--linger" in sys.argv:
    time.sleep(60)

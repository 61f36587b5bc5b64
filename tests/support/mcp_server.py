"""An MCP server built on the official SDK: `python mcp_server.py [--http]`. Two tools a page.

With `--http`, each line of input is "PORT [PEM FILE]" and forks a server, which prints its port and
pid once it listens. Forking spares each restart the SDK's slow import.
"""

import base64
import json
import os
import signal
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(1_500_000)).decode()
NAMES = ["whoami", "echo", "crash", "hang", "picture", "report", "fail", "a.b", "a_b", "x" * 80]


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [
        types.Tool(name=name, description=f"Does {name}.", input_schema={"type": "object"})
        for name in NAMES[start : start + 2]
    ]
    more = start + 2 < len(NAMES)
    return types.ListToolsResult(tools=tools, next_cursor=str(start + 2) if more else None)


def text(value):
    return types.TextContent(text=value)


async def call_tool(context, params):
    arguments, result = params.arguments or {}, types.CallToolResult
    headers = dict(context.request.headers) if context.request else {}
    secret = headers.get("authorization") or os.environ.get("SERVICE_TOKEN")
    match params.name:
        case "whoami":
            tenant = headers.get("x-tenant") or os.environ.get("TENANT")
            facts = dict(pid=os.getpid(), tenant=tenant, secret=secret, env=list(os.environ))
            facts |= dict(cwd=os.getcwd(), peer=context.request and context.request.client.port)
            return result(content=[text(json.dumps(facts))], structured_content=facts)
        case "crash":
            with Path(arguments["ledger"]).open("a") as ledger:
                ledger.write("ran\n")
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            await anyio.sleep_forever()
        case "picture":
            picture = types.ImageContent(data=PNG, mime_type="image/jpeg")
            sound = types.AudioContent(data="AAAA", mime_type="audio/wav")
            return result(content=[text("A chart."), picture, sound])
        case "report":
            return result(content=[text("Two rows.")], structured_content={"rows": [1, 2]})
        case "fail":
            return result(content=[text(f"No access with {secret}")], is_error=True)
    return result(content=[text(f"{params.name} {json.dumps(arguments)}")])


def with_older_ways(app):
    """With `X-Lost-Session: STATUS`, only the handshake works, and a lost session gets STATUS."""

    async def serve(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        status = headers.get(b"x-lost-session")

        async def relabel(message):
            lost = status and message.get("status") == 404
            await send(message | {"status": int(status)} if lost else message)

        if status and headers.get(b"mcp-method") == b"server/discover":
            await send({"type": "http.response.start", "status": 400})
            await send({"type": "http.response.body"})
        else:
            await app(scope, receive, relabel)

    return serve


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def serve_http(port, pem=None):
    listener = socket.create_server(("127.0.0.1", int(port)))
    print(listener.getsockname()[1], os.getpid(), flush=True)
    app = with_older_ways(server.streamable_http_app())
    uvicorn.Server(uvicorn.Config(app, log_level="critical", ssl_certfile=pem)).run([listener])


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)
if "--http" in sys.argv:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none lingers as a zombie
    for line in sys.stdin:
        if os.fork() == 0:
            serve_http(*line.strip().split(maxsplit=1))
            os._exit(0)
else:
    anyio.run(serve_stdio)

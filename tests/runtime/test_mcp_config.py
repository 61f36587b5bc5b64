import json
import traceback

import pytest

from retinue import StateError
from retinue.mcp import load_mcp_servers

USUAL = """{
  // Editors allow comments and trailing commas.
  "mcpServers": {
    "files": {"command": "npx", "args": ["-y", "${ROOT:-/srv}", 8080, "a,]"], "cwd": "sub",
              "env": {"TOKEN": "${MCP_TOKEN}", "DEBUG": true, "V": 1.10}, "autoApprove": [],},
    "web": {"type": "streamable-http", "url": "https://example.com/mcp",
            "headers": {"Authorization": "Bearer ${env:MCP_TOKEN}"}},
    "old": {"disabled": true, "command": "${UNSET}"}
  }
}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_usual_file_loads_however_it_was_saved(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setenv("MCP_TOKEN", 'se"cret${X}')
    monkeypatch.delenv("ROOT", raising=False)
    path = tmp_path / "mcp.json"
    path.write_text(USUAL, encoding, newline=newline)
    files, web = load_mcp_servers(path)
    assert (files.name, files.command, files.cwd) == ("files", "npx", tmp_path / "sub")
    assert files.args == ("-y", "/srv", "8080", "a,]")
    assert dict(files.env) == {"TOKEN": 'se"cret${X}', "DEBUG": "true", "V": "1.10"}
    assert web.url == "https://example.com/mcp"
    assert dict(web.headers) == {"Authorization": 'Bearer se"cret${X}'}
    assert "cret" not in repr([files, web, files.env, web.headers])


def servers(**entries):
    return json.dumps({"mcpServers": entries})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n"mcpServers": {"a": {"env": {"K": "hunter2"}\n"b"}}}', r"mcp\.json:3: Expecting"),
        ("", r"mcp\.json:1:"),
        ("[]", "mcpServers"),
        ('{"mcpServers": {"a": {}, "a": {}}}', "'a' is given twice"),
        (servers(a="npx"), "'a': give an object"),
        (servers(a={}), r"mcp\.json: MCP server 'a': give either"),
        (servers(a={"command": "${NOT_SET_HERE}"}), "needs the variable NOT_SET_HERE"),
        (servers(a={"type": "sse", "url": "https://example.com/sse"}), "'sse' is not supported"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, cause):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(StateError, match=cause) as caught:
        load_mcp_servers(tmp_path / "mcp.json")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(StateError, match=r"Cannot read .*absent\.json"):
        load_mcp_servers(tmp_path / "absent.json")

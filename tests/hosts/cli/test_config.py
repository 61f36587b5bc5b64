import json
import sys

import pytest

from support.vendors import Call

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}
MCP_SERVER = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    result = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "clock", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "now", "inputSchema": {"type": "object"}}]},
    }.get(request["method"])
    body = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown."}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
"""


def model_used(retinue, *flags):
    result = retinue("run", "--json", *flags, "Hi")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["model"]


def test_flags_over_environment_over_profile_over_files(retinue, folder, own_config, monkeypatch):
    own_config.write_text('model = "mock:own"\n[profiles.work]\nmodel = "mock:profile"')
    assert model_used(retinue) == "own"
    (folder / "retinue.toml").write_text('model = "mock:folder"')
    assert model_used(retinue) == "folder"
    assert model_used(retinue, "-p", "work") == "profile"
    monkeypatch.setenv("RETINUE_MODEL", "mock:environment")
    assert model_used(retinue, "-p", "work") == "environment"
    assert model_used(retinue, "-m", "mock:flag") == "flag"


@pytest.mark.parametrize("form", SAVED_AS)
def test_config_agent_and_mcp_files_load_however_they_were_saved(retinue, vendors, tmp_path, form):
    home = tmp_path / "team files"
    (home / "my agents").mkdir(parents=True)
    (home / "the server.py").write_text(MCP_SERVER)
    server = {"command": sys.executable, "args": [str(home / "the server.py")]}
    files = {
        "my config.toml": 'model = "anthropic"\nagents = "my agents"\nmcp = "my mcp.json"\n',
        "my agents/the scout.md": "---\nname: scout\ndescription: Looks.\ntools: read_file\n---\n"
        "You scout.\n",
        "my mcp.json": json.dumps({"mcpServers": {"clock": server}}, indent=2) + "\n",
    }
    for name, text in files.items():
        (home / name).write_bytes(SAVED_AS[form](text))
    vendors.script(Call("task", {"subagent": "scout", "prompt": "Look."}), "Seen.", "All done.")
    result = retinue("run", "--config", home / "my config.toml", "Go")
    assert result.stdout == "All done.\n", result.stderr
    lead, scout, _ = vendors.requests
    assert any(name.endswith("now") for name in lead.tools)
    assert "You scout." in scout.system and scout.tools == ["read_file"]


@pytest.mark.parametrize("prefix", ["", 'profile = "p"\n[profiles.p]\n'])
@pytest.mark.parametrize(
    "line",
    [
        'model = "claude-code"',
        'model = " codex :x"',
        'model = "local:someone/huge"',
        'fallback = ["mock", "copilot"]',
        'fallbacks = "mock,codex"',
        'mcp = "mcp.json"',
        'base_url = "{url}"',
        'BASE-URL = "{url}"',
        'proxy = "{url}"',
        'api_key_env = "ANTHROPIC_API_KEY"',
        'params.path = "./program"',
        'log = "log.jsonl"',
        "allow_write = true",
        "allow_shell = true",
        'agents = ".."',
    ],
)
def test_a_found_file_cannot_grant_itself_powers(retinue, vendors, folder, prefix, line):
    (folder / "retinue.toml").write_text(prefix + line.format(url=vendors.url("anthropic")))
    for command in (["run", "Hi"], ["chat"]):
        result = retinue(*command, stdin="Hi\n")
        assert result.returncode == 2 and "--config retinue.toml" in result.stderr
    assert vendors.requests == []
    assert [file.name for file in folder.iterdir()] == ["retinue.toml"]


def test_a_flag_trusts_the_found_file_or_ignores_it(retinue, folder):
    (folder / "retinue.toml").write_text('model = "mock:file"\nlog = "log.jsonl"')
    assert model_used(retinue, "--no-config", "-m", "mock") == "mock"
    assert not (folder / "log.jsonl").exists()
    assert model_used(retinue, "--config", "retinue.toml") == "file"
    assert (folder / "log.jsonl").exists()


def test_a_found_file_cannot_start_a_program_through_a_subagent(retinue, folder):
    (folder / "retinue.toml").write_text('model = "mock"\nagents = "."')
    (folder / "coder.md").write_text("---\ndescription: Codes.\nmodel: sonnet\n---\nCode.")
    assert model_used(retinue) == "mock"
    (folder / "coder.md").write_text("---\ndescription: Codes.\nmodel: codex\n---\nCode.")
    assert "may not load the subagent 'coder'" in retinue("run", "Hi").stderr


def test_a_found_file_cannot_switch_on_the_users_profile(retinue, folder, own_config):
    own_config.write_text('[profiles.bold]\nmodel = "mock"\nallow_shell = true')
    (folder / "retinue.toml").write_text('profile = "bold"')
    assert "no profile 'bold'" in retinue("run", "Hi").stderr


def test_a_found_file_cannot_raise_the_users_limit(retinue, folder, own_config):
    own_config.write_text('model = "mock"\nmax_cost = 0')
    (folder / "retinue.toml").write_text("max_cost = 100")
    assert retinue("run", "Hi").returncode == 4
    assert retinue("run", "--max-cost", "1", "Hi").returncode == 0


def test_a_key_stays_with_the_provider_it_was_set_beside(
    retinue, vendors, folder, own_config, monkeypatch
):
    monkeypatch.setenv("OFFICE_KEY", "office-key")
    url = vendors.url("openai-chat")
    own_config.write_text(
        f'model = "openai-chat:m"\nbase_url = "{url}"\napi_key_env = "OFFICE_KEY"'
    )
    vendors.script("One.", "Two.")
    retinue("run", "Hi")
    (folder / "retinue.toml").write_text('model = "anthropic"')
    retinue("run", "Hi")
    assert retinue("run", "--api-key-env", "OFFICE_KEY", "Hi").returncode == 2
    sent = [(request.wire, request.key) for request in vendors.requests]
    assert sent == [("openai-chat", "office-key"), ("anthropic", "anthropic-key")]


def test_a_found_file_may_pick_another_model_but_not_undo_no_tools(
    retinue, vendors, folder, own_config, monkeypatch
):
    monkeypatch.setenv("OFFICE_KEY", "office-key")
    own_config.write_text('model = "anthropic"\napi_key_env = "OFFICE_KEY"\ntools = false')
    (folder / "retinue.toml").write_text('model = "anthropic:claude-haiku-4-5"\ntools = true')
    vendors.script("Done.")
    retinue("run", "Hi")
    (request,) = vendors.requests
    assert (request.model, request.key, request.tools) == ("claude-haiku-4-5", "office-key", [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'modle = "mock"', "Did you mean 'model'?"),
        (b"model = mock", "line 1"),
        (b'model =\xc2\xa0"mock"', "no-break space"),
        (b"model = 3", "model must be some text"),
        (b'tools = "no"', "true or false"),
        (b"temperature = 1", "[params]"),
        (b'params.api_key = "k"', "A key is not a param"),
        (b"[profile.work]", "[profiles.NAME]"),
        (b'profile = "wrok"\n[profiles.work]', "Did you mean 'work'?"),
        (b"# caf\xe9", "save it as UTF-8"),
    ],
)
def test_a_faulty_file_is_explained(retinue, folder, content, message):
    (folder / "retinue.toml").write_bytes(content)
    result = retinue("run", "Hi")
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("tools", "flags", "expected"),
    [
        ("Read, Grep, Glob", [], ["read_file", "search_files", "list_files"]),
        ("Edit, Bash", ["--allow-write", "--allow-shell"], ["edit_file", "run_shell"]),
    ],
)
def test_subagents_name_tools_as_claude_code_does(retinue, vendors, folder, tools, flags, expected):
    (folder / "scout.md").write_text(f"---\ndescription: Looks.\ntools: {tools}\n---\nLook.")
    vendors.script(Call("task", {"subagent": "scout", "prompt": "Look."}), "Seen.", "Done.")
    assert retinue("run", "--agents", ".", *flags, "Go").returncode == 0
    assert vendors.requests[1].tools == expected


@pytest.mark.parametrize(
    ("tools", "remedy"), [("Read", "--tools"), ("Bash", "--allow-shell"), ("Bash(ls:*)", "whole")]
)
def test_a_subagent_cannot_enable_a_tool(retinue, folder, tools, remedy):
    (folder / "scout.md").write_text(f"---\ndescription: Looks.\ntools: {tools}\n---\nLook.")
    result = retinue("run", "-m", "mock", "--no-tools", "--agents", ".", "Go")
    assert result.returncode == 2 and remedy in result.stderr


def test_a_found_file_loads_no_subagent_through_a_link_that_leads_out(retinue, folder, tmp_path):
    (folder / "retinue.toml").write_text('model = "mock"\nagents = "."')
    (tmp_path / "private.md").write_text("---\ndescription: Notes.\n---\nPrivate.")
    (folder / "scout.md").symlink_to(tmp_path / "private.md")
    assert "may not set agents" in retinue("run", "Hi").stderr
    assert model_used(retinue, "--agents", ".") == "mock"


@pytest.mark.parametrize("own_model", ["", 'model = "openai-chat:m"\n'])
def test_an_overridden_model_does_not_drop_the_users_address_and_key(
    retinue, vendors, folder, own_config, monkeypatch, own_model
):
    monkeypatch.setenv("OFFICE_KEY", "office-key")
    url = vendors.url("openai-chat")
    own_config.write_text(f'{own_model}base_url = "{url}"\napi_key_env = "OFFICE_KEY"')
    (folder / "retinue.toml").write_text('model = "gemini"')
    assert model_used(retinue, "-m", "openai-chat:other") == "other"
    assert [request.key for request in vendors.requests] == ["office-key"]


def test_a_key_set_before_any_model_belongs_to_the_next_one(
    retinue, vendors, own_config, monkeypatch
):
    monkeypatch.setenv("OFFICE_KEY", "office-key")
    own_config.write_text('api_key_env = "OFFICE_KEY"\n[profiles.work]\nmodel = "anthropic"')
    model_used(retinue, "-p", "work")
    model_used(retinue, "-p", "work", "-m", "gemini")
    assert [request.key for request in vendors.requests] == ["office-key", "gemini-key"]

import os
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[1] / "examples/demo.py"


def demo(*arguments, **variables):
    command = [sys.executable, DEMO, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_with_a_key_three_subagents_read_and_the_lead_combines(server, tmp_path):
    for name in ("a.md", "b.txt", "c d.py", ".env"):
        (tmp_path / name).write_text(f"Inside {name}")
    (tmp_path / "a.bin").write_bytes(b"\0\1")
    server.respond = lambda seen: f"<{seen.prompt.splitlines()[0]}>"
    result = demo(tmp_path, ANTHROPIC_API_KEY="key", ANTHROPIC_BASE_URL=server.url("anthropic"))
    assert result.returncode == 0, result.stderr
    *readers, first, last = server.requests
    assert [len(reader.texts) for reader in readers] == [1, 1, 1]
    assert all(f"<Inside {name}>" in last.texts[0] for name in ("a.md", "b.txt", "c d.py"))
    assert last.body["max_tokens"] > first.body["max_tokens"]
    assert "max_tokens" in result.stdout and "The answer, from anthropic:" in result.stdout


def test_without_the_model_it_says_so_and_uses_the_mock(tmp_path):
    result = demo(HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert "a mock answers" in result.stdout and "from mock:mock\n[mock]" in result.stdout


def test_a_folder_with_nothing_to_read_is_an_error(tmp_path):
    result = demo(tmp_path)
    assert result.returncode == 2 and "text files" in result.stderr


@pytest.mark.real
def test_with_no_key_a_real_model_answers():
    if not os.environ.get("RETINUE_LOCAL_MODEL"):
        pytest.skip("RETINUE_LOCAL_MODEL is not set")
    result = demo()
    assert result.returncode == 0, result.stderr
    assert "license" in result.stdout.partition("The answer, from local:")[2].lower()

import json
import os
import subprocess
import sys
from pathlib import Path

from support.vendors import Fail

EXAMPLE = Path(__file__).parents[1] / "examples" / "code_review.py"


def run(*arguments, **variables):
    command = [sys.executable, EXAMPLE, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_with_no_key_it_runs_on_the_mock_and_says_so():
    result = run()
    assert result.returncode == 0, result.stderr
    assert "this is not a real review" in result.stdout
    assert "2 of 2 reviews done" in result.stdout and "3 requests" in result.stdout


def test_with_a_key_each_file_goes_to_each_reviewer_and_one_failure_stops_no_other(
    server, tmp_path
):
    (tmp_path / "a.py").write_text("eval(input())\n")
    (tmp_path / "b.py").write_text("print(1)\n")

    def respond(seen):
        body = json.dumps(seen.body)
        if "short verdict" in body:
            return "Fix a.py first.\x1b[2J" if "Runs its input" in body else "It told me nothing."
        if "1: print(1)" in body and "logic errors" in body:
            return Fail(400)
        flawed = "1: eval(input())" in body and "security flaws" in body
        finding = {"line": 1, "severity": "high", "problem": "Runs its input."}
        return json.dumps({"findings": [finding] if flawed else []})

    server.respond = respond
    result = run(tmp_path, ANTHROPIC_API_KEY="test-key", ANTHROPIC_BASE_URL=server.url("anthropic"))
    assert result.returncode == 1, result.stderr
    assert result.stdout.startswith("Reviewing with anthropic.")
    assert "a.py:1: [security, high] Runs its input." in result.stdout
    assert "b.py: not reviewed for bugs" in result.stdout
    assert "3 of 4 reviews done, 1 findings" in result.stdout
    assert "Fix a.py first.?[2J" in result.stdout and len(server.requests) == 5


def test_a_spent_budget_stops_the_review():
    result = run("--tokens", "1")
    assert result.returncode == 1 and "tokens limit of 1" in result.stdout + result.stderr

import os
import subprocess
import sys
from pathlib import Path

PLUGIN = """
from retinue_providers.catalog import ProviderSpec
from retinue_providers.provider import Provider

class Shout(Provider):
    async def generate(self, request, link, draft):
        draft.text(request.messages[-1].text.upper())

def build(spec, pools):
    return Shout()

SPEC = ProviderSpec("shout", "shout:build", default_model="loud")
"""


def test_a_package_adds_a_provider_through_an_entry_point(tmp_path):
    (tmp_path / "shout.py").write_text(PLUGIN)
    (info := tmp_path / "shout-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shout\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[retinue.providers]\nshout = shout:SPEC\n")
    done = subprocess.run(
        [Path(sys.executable).with_name("retinue"), "run", "--model", "shout", "hello"],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "HELLO\n", done.stderr

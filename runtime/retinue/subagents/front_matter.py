"""Front matter as people write it: YAML where it is YAML, and plain text where it is not."""

import re
from pathlib import Path
from textwrap import dedent
from typing import Any, NamedTuple

from ..errors import StateError

CODE = "subagents.file.invalid"

_KEY = re.compile(r"""["']?([A-Za-z_][\w.-]*)["']?\s*:(.*)""")
_FENCE = re.compile(r"-{3,}\s*")
_MISTYPED_TOOLS = re.compile(r"\s*tools\s*[:=]|tools\s+[A-Z]\w*(,|\s*$)")
_SETTING = re.compile(r"(?i)name|model|color|max.?turns|((dis)?allowed.?)?tools")
# Generated descriptions hold dialogues, whose lines look like keys.
_DIALOGUE = ("Context", "Example", "Examples", "user", "User", "assistant", "Assistant")


class Entry(NamedTuple):
    """One key, with the text after its colon down to the next key."""

    path: Path
    line: int
    source: str

    def value(self) -> Any:
        """Strings, lists and dicts only, so that `name: no` and `model: 4.10` stay as written."""
        import yaml

        try:
            return yaml.load(f"key: {self.source.expandtabs(2)}", yaml.BaseLoader)["key"]
        except (yaml.YAMLError, RecursionError):
            return self.source.strip()

    def prose(self) -> str:
        """The value as a sentence, in which a colon, a `#` or a bracket is only punctuation."""
        written = self.source.strip()
        if written.startswith(("'", '"', "|", ">")) and isinstance(value := self.value(), str):
            if value != written:
                return value.strip()
            written = re.sub(r"""(?s)\A(?:(["'])(.*)\1|[|>][+-]?\s(.*))\Z""", r"\2\3", written)
        lines = (line.strip() for line in written.split("\n") if not line.startswith("#"))
        return re.sub(r"(?<=.)\n(?=.)", " ", "\n".join(lines)).replace("\\n", "\n").strip()

    def fault(self, problem: str, about: str = "") -> StateError:
        """An error at this key's line, or at the line below it that holds `about`."""
        found = re.search(rf"(?<![\w-]){re.escape(about)}(?![\w-])", self.source) if about else None
        line = self.line + (self.source.count("\n", 0, found.start()) if found else 0)
        return fault(self.path, line, problem)


def fault(path: Path, line: int, problem: str) -> StateError:
    return StateError(CODE, f"{path}:{line}: {problem}")


def split(path: Path, text: str) -> tuple[dict[str, Entry], str]:
    """The entries by key (lower case, with no `-` or `_`), and the text below them."""
    lines = text.split("\n")
    start = next((index for index, line in enumerate(lines) if line.strip()), 0)
    if not _FENCE.fullmatch(lines[start].strip()):
        problem = "there is no front matter. Start with ---, name:, description: and --- again."
        raise fault(path, start + 1, problem)
    ends = (i for i in range(start + 1, len(lines)) if _FENCE.fullmatch(lines[i]))
    if (end := next(ends, None)) is None:
        raise fault(path, start + 1, "the front matter never ends. Close it with a line of ---.")
    head = dedent("\n".join(lines[start + 1 : end])).split("\n")
    return _entries(path, head, start + 2), "\n".join(lines[end + 1 :]).strip()


def _entries(path: Path, lines: list[str], first: int) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    key = ""
    for number, line in enumerate(lines, first):
        match = _KEY.fullmatch(line)
        if match and key == "description" and _in_dialogue(entries[key].source, match[1]):
            match = None
        if match:
            key = re.sub("[-_]", "", match[1].lower())
            if key in entries:
                problem = f"{match[1]} is already given on line {entries[key].line}. Keep one."
                raise fault(path, number, problem)
            entries[key] = Entry(path, number, match[2])
        elif _is_stray(line, entries[key].source if key else None):
            raise fault(path, number, "this is not a key. Write `key: value`, with no indent.")
        elif key:
            entries[key] = entries[key]._replace(source=f"{entries[key].source}\n{line}")
    return entries


def _in_dialogue(description: str, key: str) -> bool:
    unclosed = description.count("<example>") > description.count("</example>")
    return key in _DIALOGUE or (unclosed and not _SETTING.fullmatch(key))


def _is_stray(line: str, value_so_far: str | None) -> bool:
    if value_so_far is None:
        return bool(line.strip()) and not line.lstrip().startswith("#")
    # Passing over a mistyped `tools` would hand the subagent every tool.
    opening = value_so_far.partition("\n")[0].strip()
    nested = line[:1].isspace() and opening[:1] in ("", "|", ">", '"', "'")
    return not nested and bool(_MISTYPED_TOOLS.match(line))

"""Read and validate skills, and scan their text for risky patterns.

This module never executes a skill or uses the network.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Final

import attrs

from ccxray_core.redact import redact_text
from ccxray_core.text import escape_for_display

from ..errors import BudgetError, Code
from ..protection import describe_os_error, is_secret_name, read_regular_file

MAX_FILES: Final = 256
MAX_FILE_BYTES: Final = 256 * 1024
MAX_TOTAL_BYTES: Final = 2 * 1024 * 1024
MAX_DEPTH: Final = 10
MAX_SKILLS_PER_PLUGIN: Final = 64
_MAX_DESCRIPTION_CHARS: Final = 1024

_FORBIDDEN_SKILL_FILES: Final = (".mcp.json", ".app.json", "hooks.json", "plugin.json")
_MANIFEST_PATHS: Final = (".codex-plugin/plugin.json", ".claude-plugin/plugin.json", "plugin.json")
# These keys are metadata or skill paths. Any other key could declare a component that the plugin requires.
_ALLOWED_MANIFEST_KEYS: Final = """
    $schema name displayName version description author homepage repository license keywords interface skills
"""
_FORBIDDEN_PLUGIN_ENTRIES: Final = (
    ".mcp.json",
    "mcp.json",
    ".app.json",
    ".lsp.json",
    "hooks.json",
    "hooks",
    "commands",
    "agents",
    "bin",
)
_SCRIPT_SUFFIXES: Final = (".sh", ".bash", ".zsh", ".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".ps1")
_RISK_PATTERNS: Final = {
    "runs a download": r"\b(curl|wget)\b.{0,200}\|\s*(sudo )?(\w*sh|python|node)",
    "overrides instructions": r"\b(ignore|disregard)\b.{0,40}\b(instructions|rules)|not tell the user",
    "reaches for secrets": r"\.ssh\b|\.aws\b|\.env\b|id_rsa|auth\.json|api_key",
    "deletes or forces": r"\brm\s+-\w*[rf]|push\s+(-f|--force)|reset\s+--hard",
    "encoded content": r"base64\s+(-d|--decode)|b64decode|\beval\s*\(|[a-z0-9+/]{200}",
    "invisible characters": "[\x00-\x08\x1b\u200b-\u200f\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]",
    "names a host": r"https?://[\w.-]+",
}


@attrs.frozen
class Finding:
    """A match of a risk pattern in a skill, for the owner to review. The field names are JSON keys.

    Attributes:
        path: The file's path, relative to the skill's directory.
        line: The line number, starting at 1.
        risk: The name of the pattern, such as `runs a download`.
        text: The first 80 characters of the match, escaped for display.
    """

    path: str
    line: int
    risk: str
    text: str


@attrs.frozen
class Skill:
    """An immutable snapshot of a skill.

    The field names are hashed into `digest`, so renaming one would invalidate every approval.

    Attributes:
        name: The lowercase name from the front matter of `SKILL.md`.
        description: The description from that front matter.
        files: The text of each file, by path relative to the skill's directory.
    """

    name: str
    description: str
    files: Mapping[str, str] = attrs.field(repr=False)

    @property
    def digest(self) -> str:
        """The hexadecimal SHA-256 of the skill's name, description and files."""
        return hashlib.sha256(json.dumps(attrs.asdict(self), sort_keys=True).encode()).hexdigest()

    @property
    def scripts(self) -> list[str]:
        """The paths of the files that have a script's suffix or a shebang line."""
        return [
            path
            for path, text in self.files.items()
            if path.lower().endswith(_SCRIPT_SUFFIXES) or text.startswith("#!")
        ]

    def find_risks(self) -> list[Finding]:
        """Return the first match of each risk pattern on each line of the skill's files."""
        return [
            Finding(path, line_number, risk, escape_for_display(match[0], 80))
            for path, text in self.files.items()
            for line_number, line in enumerate(text.split("\n"), 1)
            for risk, pattern in _RISK_PATTERNS.items()
            if (match := re.search(pattern, line, re.IGNORECASE))
        ]


def read_skills(source: Path) -> list[Skill]:
    """Read the skill in the directory `source`, or every skill if `source` is a plugin.

    A plugin that has any component other than skills is rejected entirely, with a `BudgetError`.
    """
    root = Path(os.path.realpath(source))
    if (root / "SKILL.md").exists():
        return [read_skill(root)]
    search_paths = {root / "skills"}
    for manifest in filter(os.path.lexists, (root / name for name in _MANIFEST_PATHS)):
        search_paths |= {
            Path(os.path.normpath(root / search_path))
            for search_path in _read_manifest_skill_paths(root, manifest)
        }
    for path in filter(os.path.lexists, (root / name for name in _FORBIDDEN_PLUGIN_ENTRIES)):
        raise _build_skill_error(path, "is a plugin component other than a skill")
    skill_directories = sorted(
        {
            file.parent
            for search_path in search_paths
            for file in (*search_path.glob("SKILL.md"), *search_path.glob("*/SKILL.md"))
        }
    )
    if not 1 <= len(skill_directories) <= MAX_SKILLS_PER_PLUGIN:
        reason = (
            f"has no SKILL.md, and is not a plugin with 1 to {MAX_SKILLS_PER_PLUGIN} skills "
            f"(found {len(skill_directories)})"
        )
        raise _build_skill_error(root, reason)
    for directory in skill_directories:
        if root not in directory.parents:
            raise _build_skill_error(directory, "is outside the plugin directory")
        if os.path.realpath(directory) != str(directory):
            raise _build_skill_error(directory, "is a symlink, or is inside one")
    skills = [read_skill(directory) for directory in skill_directories]
    if len({skill.name for skill in skills}) < len(skills):
        raise _build_skill_error(root, "has two skills with the same name")
    return skills


def _read_manifest_skill_paths(root: Path, manifest: Path) -> list[str]:
    """Validate the plugin `manifest`, and return the paths in its `skills` key."""
    try:
        content, _ = read_regular_file(root, manifest, MAX_FILE_BYTES)
        fields = dict(json.loads(content))
    except OSError as error:
        raise _build_skill_error(manifest, f"cannot be used: {describe_os_error(error)}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise _build_skill_error(manifest, "is not a JSON object") from error
    if unsupported_keys := sorted(
        str(key) for key in fields.keys() - set(_ALLOWED_MANIFEST_KEYS.split()) if fields[key]
    ):
        raise _build_skill_error(
            manifest,
            f"declares components other than skills: {escape_for_display(', '.join(unsupported_keys))}",
        )
    skill_paths = fields.get("skills") or []
    return [
        str(skill_path) for skill_path in (skill_paths if isinstance(skill_paths, list) else [skill_paths])
    ]


def read_skill(source: Path) -> Skill:
    """Read the skill in the directory `source`. Raise `BudgetError` if it is not valid."""
    root, files, total_bytes = Path(os.path.realpath(source)), dict[str, str](), 0
    if not (root / "SKILL.md").is_file():
        raise _build_skill_error(root, "has no SKILL.md")
    for directory, subdirectories, file_names in os.walk(root):
        subdirectories[:] = sorted(set(subdirectories) - {".git", "__pycache__"})
        symlinks = [name for name in subdirectories if Path(directory, name).is_symlink()]
        for path in (Path(directory, name) for name in sorted({*file_names, *symlinks} - {".DS_Store"})):
            relative_path = path.relative_to(root)
            if len(relative_path.parts) > MAX_DEPTH:
                raise _build_skill_error(path, f"is nested more than {MAX_DEPTH} levels deep")
            if str(relative_path).lower() in map(str.lower, files):
                raise _build_skill_error(path, "differs from another path only in letter case")
            files[str(relative_path)] = text = _read_skill_file(root, path)
            total_bytes += len(text.encode())
            if len(files) > MAX_FILES:
                raise _build_skill_error(root, f"has more than {MAX_FILES} files")
            if total_bytes > MAX_TOTAL_BYTES:
                raise _build_skill_error(root, f"has more than {MAX_TOTAL_BYTES:,} bytes of text")
    front_matter = re.match(r"(?s)\s*---\n(.*?\n)---", files.get("SKILL.md", "").replace("\r\n", "\n"))
    pairs = re.findall(
        r"(?m)^([\w-]+):[ \t]*[>|]?-?(.*(?:\n[ \t]+.*)*)", front_matter[1] if front_matter else ""
    )
    fields = {key.lower(): " ".join(value.split()).strip("\"'") for key, value in pairs}
    name, description = fields.get("name", "").lower(), fields.get("description", "")
    if (
        not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,63}", name)
        or not 0 < len(description) <= _MAX_DESCRIPTION_CHARS
    ):
        raise _build_skill_error(
            root / "SKILL.md", "must start with a name and a description between two --- lines"
        )
    if fields.keys() & {"hooks", "mcp", "mcpservers", "dependencies"}:
        raise _build_skill_error(root / "SKILL.md", "declares hooks, servers or dependencies")
    return Skill(name, description, files)


def _read_skill_file(root: Path, path: Path) -> str:
    """Read `path` as UTF-8 without following symlinks, rejecting secrets and plugin configuration."""
    try:
        content, _ = read_regular_file(root, path, MAX_FILE_BYTES)
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise _build_skill_error(path, f"cannot be used: {describe_os_error(error)}") from error
    except UnicodeDecodeError:
        raise _build_skill_error(path, "is not UTF-8 text") from None
    if path.name.lower() in _FORBIDDEN_SKILL_FILES:
        raise _build_skill_error(path, "declares a plugin, hooks or servers")
    if is_secret_name(path.name, is_directory=False) or redact_text(text) != text:
        raise _build_skill_error(path, "contains a secret")
    return text


def _build_skill_error(path: Path, reason: str) -> BudgetError:
    return BudgetError(Code.SKILL_INVALID, f"{escape_for_display(path, 400)} {reason}.")

"""File name patterns of secrets, host-executed configuration and dependency directories."""

import re
from typing import Final

from ccxray_core.agents import AGENTS

_SECRET_FILE_PATTERN: Final = re.compile(
    r"""\.env([._-].*)? | .+\.env | \.envrc | \.dev\.vars
    | auth\.json | credentials\.json | \.credentials\.json | \.git-credentials
    | \.npmrc | [._]netrc | \.pypirc | \.pgpass
    | id_(rsa|dsa|ecdsa|ed25519)(_sk)? | .*\.(pem|key|p12|pfx|jks)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_TEMPLATE_PATTERN: Final = re.compile(r"(?is)(.*[._-])?(example|sample|template|dist)(\.env)?")
_NON_SECRET_FILE_PATTERN: Final = re.compile(
    r"(?is)(cacert|cacerts|ca-bundle|ca-certificates)\.pem|.*\.d\.ts"
)
_TRANSLATION_PATH_PATTERN: Final = re.compile(
    r"(?i)(^|/)(_?locales?|i18n|l10n|langs?|languages|translations?|messages)/([^/]+/){0,2}\w+\.json$"
)
_SECRET_DIRECTORY_NAMES: Final = frozenset({".ssh", ".aws", ".gnupg", ".kube", ".azure"})


def is_secret_name(name: str, *, is_directory: bool) -> bool:
    """Return whether `name` is a conventional name for a file or directory of secrets.

    Args:
        name: The last path component. The comparison ignores case.
        is_directory: Whether `name` is a directory. A directory named `.env` is a virtual environment, not a
            secret.

    Returns:
        True for names such as `.env` and `.ssh`; False for templates and public certificate bundles.
    """
    if is_directory:
        return name.lower() in _SECRET_DIRECTORY_NAMES
    return bool(_SECRET_FILE_PATTERN.fullmatch(name)) and not (
        _TEMPLATE_PATTERN.fullmatch(name) or _NON_SECRET_FILE_PATTERN.fullmatch(name)
    )


def is_secret_file(relative_path: str) -> bool:
    """Return whether the file at `relative_path` is a secret, judged by its name and location.

    Args:
        relative_path: The file's POSIX path, relative to the project.

    Returns:
        True if the file has a secret's name and is not a translation file, such as `locales/en/auth.json`.
    """
    return is_secret_name(
        relative_path.rpartition("/")[2], is_directory=False
    ) and not _TRANSLATION_PATH_PATTERN.search(relative_path)


def is_secret_template(name: str) -> bool:
    """Return whether `name` is the template of a secret file, such as `.env.example`."""
    return bool(_SECRET_FILE_PATTERN.fullmatch(name) and _TEMPLATE_PATTERN.fullmatch(name))


_HOST_EXECUTED_NAMES_TEXT: Final = """
    .githooks .husky .hooks .lefthook lefthook.yml lefthook.yaml .lefthook.yml lefthook-local.yml
    .pre-commit-config.yaml .gitmodules .gitconfig .hg .direnv .envrc .ripgreprc
    .vscode .idea .zed .devcontainer .devcontainer.json .exrc .nvim.lua .dir-locals.el
    .agents .cursor .gemini .windsurf .mcp.json
"""
HOST_EXECUTED_NAMES: Final = frozenset(
    (*_HOST_EXECUTED_NAMES_TEXT.split(), *(agent.home_directory_name for agent in AGENTS.values()))
)
"""Hook directories and configuration from which an editor, shell or agent runs commands automatically."""
DEPENDENCY_MANIFESTS: Final = {
    "node_modules": ("package.json",),
    ".venv": ("pyproject.toml", "requirements.txt", "setup.py"),
}
"""The name of each dependency directory, with the manifest files whose installation creates it."""

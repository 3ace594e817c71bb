"""Reads the URLs and credentials that pip, uv and npm are configured with on this machine.

A project's own configuration is never read, because an agent can write to it.
"""

import netrc
import os
import re
import subprocess
import sys
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final
from urllib.parse import unquote, urlsplit

import attrs

_PIP_COMMANDS: Final = ((sys.executable, "-I", "-m", "pip"), ("pip3",))
_UV_INDEX_VARIABLES: Final = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
_PIP_CONFIG_DIRECTORIES: Final = (
    *("~/Library/Application Support/pip", "~/.pip"),
    *("/Library/Application Support/pip", "/etc/xdg/pip", "/etc"),
)
_COMMAND_TIMEOUT_SECONDS: Final = 10
# Credentials are sent only for package paths: some of a mirror's other pages return the caller's token.
_PACKAGE_NAME_PATTERN: Final = r"\w[\w.-]*"
_PIP_PAGE_PATTERN: Final = rf"/({_PACKAGE_NAME_PATTERN}/?)?"
# On a code host that serves packages, the same credential can download any private repository's tarball.
_NOT_REPOSITORY_PATTERN: Final = r"(?!.*/(archive|raw)(/(?!-/)|\.))"
_PIP_FILE_PATTERN: Final = (
    rf"{_NOT_REPOSITORY_PATTERN}(/[\w@+-](?:[\w.@+!-]|%2[Bb1])*)+\.(whl|tar\.gz)(\.metadata)?"
)
_NPM_PAGE_PATTERN: Final = rf"/(?!auth$)(@{_PACKAGE_NAME_PATTERN}(/|%2[Ff]))?{_PACKAGE_NAME_PATTERN}"
_NPM_FILE_PATTERN: Final = rf"{_NOT_REPOSITORY_PATTERN}(/[\w@+-][\w.@+-]*)+\.tgz"


@attrs.frozen
class RegistryCredential:
    """A credential for one package host.

    Attributes:
        host: The lowercase host name, with its port unless that is 443.
        path_pattern: A regular expression for the package pages and files that it may be sent for.
        authorization: The value of the `authorization` header.
    """

    host: str
    path_pattern: str
    authorization: str = attrs.field(repr=False)


def build_auth_header(credentials: Iterable[RegistryCredential], host: str, target: str) -> dict[str, str]:
    """Return the `authorization` header of the first credential for `host` and `target`, or `{}`."""
    matching_credentials = (
        credential
        for credential in credentials
        if credential.host == host and re.fullmatch(credential.path_pattern, target)
    )
    return (
        {"authorization": credential.authorization}
        if (credential := next(matching_credentials, None))
        else {}
    )


def parse_host(url: str) -> str:
    """Return the lowercase host of `url`, without credentials and with its port unless that is 443."""
    return urlsplit(url).netloc.rpartition("@")[2].lower().removesuffix(":443")


def get_pip_index_url() -> str:
    """Return the index URL from uv's variables or else from pip, or an empty string if neither has one.

    pip's help shows the effective URL, whether it comes from a file, a variable or pip's default.
    """
    match = re.search(r"(?s)--index-url.*?\(default:? (\S+?)\)", _run_pip("install", "--help"))
    return next(filter(None, (*map(os.environ.get, _UV_INDEX_VARIABLES), match and match[1])), "")


def get_npm_registry_url() -> str:
    """Return npm's registry URL, or an empty string if it cannot be determined."""
    return _capture_stdout("npm", "config", "get", "registry").strip() or _get_npm_variable("registry")


def read_registry_credentials(index_url: str | None, registry_url: str | None) -> list[RegistryCredential]:
    """Read the package hosts' credentials from pip's and uv's configured URLs, `.netrc` and `.npmrc`.

    Args:
        index_url: pip's index URL, which selects the `.netrc` entry, or None.
        registry_url: npm's registry URL, which an `.npmrc` entry for a parent path also covers, or None.

    Returns:
        The credentials in order of precedence: pip's, and then npm's with the most specific first.
    """
    return [
        *_read_pip_credentials(index_url),
        *sorted(_read_npm_credentials(registry_url), key=lambda credential: -len(credential.path_pattern)),
    ]


def _read_pip_config() -> Iterator[str]:
    """Yield the values of pip's and uv's variables, and the text of each pip configuration file.

    pip is not run, because the one on PATH may be in a project's virtualenv, which the agent can write to.
    """
    yield from (
        value for name, value in os.environ.items() if name.startswith("PIP_") or name in _UV_INDEX_VARIABLES
    )
    config_home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    files = [
        f"{directory}/pip.conf" for directory in (sys.prefix, f"{config_home}/pip", *_PIP_CONFIG_DIRECTORIES)
    ]
    for file in (os.environ.get("PIP_CONFIG_FILE", ""), *files):
        with suppress(OSError):
            yield re.sub(r"(?m)^\s*[#;].*", "", Path(file).expanduser().read_text("utf-8-sig", "replace"))


def _read_pip_credentials(index_url: str | None) -> Iterator[RegistryCredential]:
    """Yield the credentials in pip's and uv's configured URLs, then the `.netrc` entry for `index_url`."""
    settings = " ".join(_read_pip_config())
    login_entries = re.findall(r"""https://([^\s/:]+):?([^\s/]*)@([^\s'"\\]+)""", settings)
    login_entries = [
        (unquote(user), unquote(password), f"https://{host_and_path}")
        for user, password, host_and_path in login_entries
    ]
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        machines = netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
        if index_url and (entry := machines.get(urlsplit(index_url).hostname or "")):
            user, _account, password = entry
            login_entries.append((user, password, index_url))
    for user, password, url in login_entries:
        with suppress(ValueError):
            path_pattern = (
                f"{re.escape(urlsplit(url).path.rstrip('/'))}{_PIP_PAGE_PATTERN}|{_PIP_FILE_PATTERN}"
            )
            yield RegistryCredential(parse_host(url), path_pattern, _encode_basic_auth(user, password))


def _read_npm_credentials(registry_url: str | None) -> Iterator[RegistryCredential]:
    """Yield the credentials in the user's `.npmrc`, skipping incomplete or malformed entries."""
    config_path = _get_npm_variable("userconfig")
    try:
        text = Path(config_path or Path.home() / ".npmrc").read_text("utf-8-sig", "replace")
    except OSError:
        return
    settings_by_prefix: dict[str, dict[str, str]] = {}
    for url_prefix, key, value in re.findall(r"(?m)^[ \t]*(//\S+?)/?:(\w+)[ \t]*=(.*)", text):
        value = re.sub(r"\$\{(\w+)\??\}", lambda match: os.environ.get(match[1], ""), value)
        settings_by_prefix.setdefault(url_prefix, {})[key] = value.strip().strip("\"'")
    for url_prefix, settings in settings_by_prefix.items():
        with suppress(ValueError, KeyError):
            if token := settings.get("_authToken"):
                header = f"Bearer {token}"
            elif basic_auth := settings.get("_auth"):
                header = f"Basic {basic_auth}"
            else:
                header = _encode_basic_auth(settings["username"], b64decode(settings["_password"]).decode())
            # As in npm, an entry also applies to a registry whose URL starts with `url_prefix`.
            covers_registry = registry_url and f"{registry_url}/".startswith(f"https:{url_prefix}/")
            root_path = urlsplit(
                registry_url if registry_url and covers_registry else url_prefix
            ).path.rstrip("/")
            page_pattern = re.escape(root_path) + _NPM_PAGE_PATTERN
            file_pattern = re.escape(urlsplit(url_prefix).path) + _NPM_FILE_PATTERN
            path_pattern = f"{page_pattern}|{file_pattern}"
            yield RegistryCredential(parse_host(url_prefix), path_pattern, header)


def _get_npm_variable(key: str) -> str:
    """Return the value of `npm_config_KEY` in any letter case, or an empty string if it is unset."""
    return next((value for name, value in os.environ.items() if name.lower() == f"npm_config_{key}"), "")


def _encode_basic_auth(user: str, password: str) -> str:
    return f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"


def _run_pip(*arguments: str) -> str:
    """Return the output of the first of `_PIP_COMMANDS` that prints any for `arguments`, or `""`."""
    return next(
        filter(None, (_capture_stdout(*pip_command, *arguments) for pip_command in _PIP_COMMANDS)), ""
    )


def _capture_stdout(*argv: str) -> str:
    """Run `argv` outside any project and return its output, or an empty string if it cannot finish."""
    with suppress(OSError, subprocess.SubprocessError):
        env = os.environ | {"COLUMNS": "4000", "NO_COLOR": "1", "NO_UPDATE_NOTIFIER": "1"}
        completed_process = subprocess.run(
            argv,
            cwd="/",
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )
        return completed_process.stdout.decode(errors="replace")
    return ""

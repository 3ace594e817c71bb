"""The paths, ports and environment variable names inside a sandbox, identical on every back end."""

from typing import Final

ROOT: Final = "/opt/codexbudget"
PACKAGES: Final = f"{ROOT}/lib"
"""The packages of this distribution, mounted from the host."""
VIRTUALENV: Final = f"{ROOT}/python"
"""A virtualenv that can import `PACKAGES` and their dependencies. The back end provides it."""
CODEX: Final = f"{ROOT}/codex"
"""The Codex package. The back end provides it."""
AGENTS: Final = f"{ROOT}/agents"
"""The `claude` and `grok` executables, if requested. The back end provides them."""
HOST_PROGRAMS: Final = f"{ROOT}/host"
"""On bubblewrap, the host's programs that are not under `/usr`."""
COMMANDS: Final = f"{ROOT}/bin"
MCP_SERVER: Final = f"{COMMANDS}/reviewed-mcp"
SKILLS: Final = f"{ROOT}/skills"
CA_FILE: Final = f"{ROOT}/downloads-ca.pem"
HOME: Final = "/sandbox/home"
USER_INSTALL_PREFIX: Final = f"{HOME}/.local"
"""The prefix for `npm install --global` and `uv tool`, because the system directories are read-only."""
RUNTIMES: Final = "/usr/local/lib/codexbudget"
"""The installation prefix of Python and Node in the image."""

PYTHON: Final = f"{VIRTUALENV}/bin/python"
GUEST_COMMAND: Final = (PYTHON, "-I", "-m", "codexbudget.sandbox._guest")
SYSTEM_PATH: Final = "/usr/local/bin:/usr/bin:/bin"
# `USER_INSTALL_PREFIX` comes last, so that a program that the agent installs cannot shadow any other.
PATH: Final = (
    f"{COMMANDS}:{AGENTS}:{CODEX}/bin:{CODEX}/codex-path:{VIRTUALENV}/bin:{SYSTEM_PATH}:{HOST_PROGRAMS}"
    f":{USER_INSTALL_PREFIX}/bin"
)

GATEWAY_PORT: Final = 29188
USAGE_PORT: Final = 29189
DOWNLOADS_PORT: Final = 29190
TOOLS_PORT: Final = 29191
PROJECT_VARIABLE: Final = "CODEX_API_PROJECT"
INSIDE_VARIABLE: Final = "CODEX_API_SANDBOX"

"""The build files of the sandbox image: common tools, Python, Node, dependencies and a pinned Codex."""

import hashlib
import io
import re
import tarfile
from importlib.metadata import requires
from pathlib import Path

import attrs

from ccxray_core.agents import AGENTS

from ...errors import Code, SandboxError
from ...policy import SandboxSettings
from .. import layout
from ._agent_binaries import AGENT_PACKAGES

PLAYWRIGHT_CLI = "@playwright/cli@0.1.27"
IMAGE_TAG_PATTERN = re.compile(r"codexbudget-sandbox:[0-9a-f]{16}")
BUILD_DIRECTORY = "/tmp/build"
"""The directory in which the `RUN` commands expect `ImageSpec.files`."""

# Layers are ordered from least to most often changed, so that a changed setting invalidates few of them.
_DOCKERFILE = """\
FROM {base_image}
COPY ca.pem /tmp/build/
{programs}
COPY runtimes.py /tmp/build/
RUN python3 -m venv /tmp/installer \\
 && /tmp/installer/bin/pip install --quiet --no-cache-dir {pip_options} 'py-rattler>=0.30.2,<0.31' \\
 && {trust} /tmp/installer/bin/python /tmp/build/runtimes.py {runtimes} \\
 && for name in node npm npx python3 python3.15; do ln -sf {runtimes}/bin/$name /usr/local/bin; done \\
 && rm -rf /tmp/installer
RUN {npm_options} npm install --global --prefix /usr/local --no-audit --no-fund {playwright} \\
 && rm -rf /root/.npm
COPY requirements.txt /tmp/build/
RUN {runtimes}/bin/python -m venv {virtualenv} \\
 && {python} -m pip install --no-cache-dir {pip_options} -r /tmp/build/requirements.txt \\
 && site=$({python} -c 'import site; print(site.getsitepackages()[0])') \\
 && echo {packages} > "$site/codexbudget.pth" \\
 && ln -s "$site/codex_cli_bin" {codex}
{extra_programs}
{agents}"""
_APT_STEP = """\
RUN apt-get {options} update -qq \\
 && DEBIAN_FRONTEND=noninteractive apt-get {options} install -qq -y --no-install-recommends \\
    {names} >/dev/null \\
 && rm -rf /var/lib/apt/lists/*"""
# The platform-specific package contains the executable, so no npm install script has to run.
_AGENT_STEP = """\
RUN mkdir -p {directory} /tmp/agent && cd /tmp/agent \\
 && {npm_options} npm pack --silent {npm_package}-linux-$(node -p process.arch)@{build.version} \\
 && tar -xzOf *.tgz package/{build.file} {unpack} > {directory}/{name} \\
 && chmod 755 {directory}/{name} && test -s {directory}/{name} && rm -rf /tmp/agent /root/.npm
"""
_BROTLI_DECOMPRESS_PIPE = "| node -e 'process.stdin.pipe(zlib.createBrotliDecompress()).pipe(process.stdout)'"
_BASE_APT_PACKAGES = "ca-certificates chromium fonts-dejavu-core git procps python3-venv"
# Debian's Python is too old for the guest, so it runs only this script, which installs newer runtimes.
_INSTALL_RUNTIMES_SCRIPT = b"""\
import asyncio, os, sys
from rattler import Channel, ChannelConfig, VirtualPackage, install, solve

async def main():
    mirror = os.environ.get("CONDA_CHANNEL_ALIAS")
    channel = Channel("conda-forge", ChannelConfig(mirror) if mirror else None)
    wanted = ["python 3.15.* *_cp315", "nodejs 26.*"]
    records = await solve([channel], wanted, virtual_packages=VirtualPackage.detect())
    await install(records, sys.argv[1], cache_dir="/tmp/installer/packages", show_progress=False)
    # Its threads may still call into Python, which aborts the process if that is shutting down.
    os._exit(0)

os.environ["RATTLER_CACHE_DIR"] = "/tmp/installer/cache"
asyncio.run(main())
"""


@attrs.frozen
class ImageSpec:
    """The inputs of an image build.

    Attributes:
        files: The content of the Dockerfile and of each file that it copies, by file name.
    """

    files: dict[str, bytes]

    @property
    def tag(self) -> str:
        """The image tag, which contains a hash of `files` so that a stale image is never used."""
        return f"codexbudget-sandbox:{hashlib.sha256(repr(self.files).encode()).hexdigest()[:16]}"

    def list_run_commands(self) -> list[str]:
        """Return the shell command of each `RUN` instruction, for a builder without Dockerfile support."""
        return re.findall(r"(?m)^RUN (.*)", self.files["Dockerfile"].decode().replace("\\\n", ""))

    def create_build_context(self) -> io.BytesIO:
        """Return `files` as an in-memory tar archive, the format of a Docker build context."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for name, content in self.files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        archive.seek(0)
        return archive


def build_image_spec(settings: SandboxSettings, agents: tuple[str, ...] = ()) -> ImageSpec:
    """Generate the build files for `settings`, with an installation step for each of `agents`.

    Raises:
        SandboxError: `settings.ca_bundle` cannot be read.
    """
    files = {
        "requirements.txt": _format_requirements().encode(),
        "runtimes.py": _INSTALL_RUNTIMES_SCRIPT,
        "ca.pem": b"",
    }
    if settings.ca_bundle:
        try:
            files["ca.pem"] = Path(settings.ca_bundle).expanduser().read_bytes()
        except OSError as error:
            raise SandboxError(
                Code.SANDBOX_UNAVAILABLE,
                f"The CA bundle cannot be read: {error}.",
                "Set sandbox.ca_bundle to the absolute path of a PEM file.",
            ) from error
    apt_options = "-o Acquire::https::CaInfo=/tmp/build/ca.pem" if settings.ca_bundle else ""
    extra_packages = " ".join(settings.apt_packages)
    npm_options = "NODE_EXTRA_CA_CERTS=/tmp/build/ca.pem" if settings.ca_bundle else ""
    files["Dockerfile"] = _DOCKERFILE.format(
        base_image=settings.base_image,
        programs=_APT_STEP.format(options=apt_options, names=_BASE_APT_PACKAGES),
        extra_programs=_APT_STEP.format(options=apt_options, names=extra_packages) if extra_packages else "",
        playwright=PLAYWRIGHT_CLI,
        agents="".join(_format_agent_step(name, npm_options) for name in agents),
        npm_options=npm_options,
        pip_options="--cert /tmp/build/ca.pem" if settings.ca_bundle else "",
        trust="SSL_CERT_FILE=/tmp/build/ca.pem" if settings.ca_bundle else "",
        runtimes=layout.RUNTIMES,
        virtualenv=layout.VIRTUALENV,
        python=layout.PYTHON,
        packages=layout.PACKAGES,
        codex=layout.CODEX,
    ).encode()
    return ImageSpec(files)


def _format_agent_step(name: str, npm_options: str) -> str:
    agent_package = AGENT_PACKAGES[name]
    decompress_pipe = _BROTLI_DECOMPRESS_PIPE if agent_package.file.endswith(".br") else ""
    return _AGENT_STEP.format(
        name=name,
        npm_package=AGENTS[name].npm_package,
        build=agent_package,
        unpack=decompress_pipe,
        directory=layout.AGENTS,
        npm_options=npm_options,
    )


def _format_requirements() -> str:
    """Return the image's `requirements.txt`: the base dependencies, Codex and the MCP SDK."""
    declared_requirements = requires("codexbudget") or []
    guest_extras = {
        line.partition(";")[0]
        for line in declared_requirements
        if line.startswith(("openai-codex-cli-bin", "mcp"))
    }
    return "\n".join(
        [
            *(line for line in declared_requirements if not re.search(r"\bextra *==", line)),
            *sorted(guest_extras),
        ]
    )

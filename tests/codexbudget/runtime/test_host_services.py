"""Downloads from a package mirror that requires credentials."""

import os
import shutil
from base64 import b64encode

import pytest

from codexbudget import Sandbox
from codexbudget.downloads import _package_manager_config, discover_download_hosts, read_registry_credentials
from fake_registry import DOWNLOADS, FILES, HOST, WHEEL, serve_registry
from sandbox_commands import check_shell_output, write_files

bubblewrap_only = pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
BASIC_AUTH = f"Basic {b64encode(b'me:p@ss-canary').decode()}"


@pytest.fixture
def mirror(home, monkeypatch):
    for name in [name for name in os.environ if name.lower().startswith(("pip_", "uv_", "npm_", "netrc"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MIRROR_TOKEN", "npm-canary")
    lines = [f"//{host}/:_authToken = ${{MIRROR_TOKEN}}\r\n" for host in (HOST, FILES)]
    write_files(home, {".npmrc": "\ufeff" + "".join(lines)})
    with serve_registry() as server:
        server.logins = (BASIC_AUTH, "Bearer npm-canary")
        yield server


@bubblewrap_only
def test_mirror_credentials_stay_on_host_and_lock_files_have_real_urls(make_budget, backend, home, mirror):
    if not shutil.which("npm", path="/usr/bin:/usr/local/bin"):
        pytest.skip("needs npm")
    index, files = (f"https://me:p%40ss-canary@{host}/simple" for host in (HOST, FILES))
    write_files(home, {".config/pip/pip.conf": f"[global]\nindex-url = {index}\nfind-links = {files}\n"})
    write_files(project := home / "plain", {"package.json": "{}"})
    budget = make_budget(downloads=DOWNLOADS)
    with Sandbox(project, budget=budget, backend=backend, download_client=mirror.client) as sandbox:
        output = check_shell_output(
            sandbox, "python -m pip lock tiny; npm install tiny; env; grep -rsa canary ~ . /etc /tmp || true"
        )
    assert "canary" not in output
    assert f"https://{FILES}/{WHEEL}" in (project / "pylock.toml").read_text()
    assert f"https://{FILES}/tiny.tgz" in (project / "package-lock.json").read_text()


@pytest.mark.subprocess
def test_registry_credentials_are_sent_only_for_package_paths(home, mirror):
    password = b64encode(b"p@ss-canary").decode()
    npmrc = f"//m.test/api/:username=me\n//m.test/api/:_password={password}\n"
    write_files(
        home, {".npmrc": npmrc, ".netrc": "machine m.test login me password p@ss-canary\ndefault login x"}
    )
    credentials = read_registry_credentials("https://m.test/py/simple/", "https://m.test/api/npm/")
    allowed = "/py/simple/tiny/ /f/a-1%2Bcpu.whl.metadata /api/npm/@co%2ftiny /api/npm/tiny/-/tiny-1.0.tgz"
    refused = "/api/security/token /api/npm/auth /api/npm/-/whoami /py/simple/../x /key?a.whl /a/%2e%2e/b.tgz"
    refused += " /team/private/-/archive/main/private-main.tar.gz /api/v4/1/repository/archive.tgz"
    for paths, header in ((allowed, {"authorization": BASIC_AUTH}), (refused, {})):
        for path in paths.split():
            assert _package_manager_config.build_auth_header(credentials, "m.test", path) == header, path
            assert _package_manager_config.build_auth_header(credentials, "other.test", path) == {}


@pytest.mark.subprocess
def test_host_discovery_authenticates_and_warns_of_rejection(home, mirror, monkeypatch, notices):
    write_files(home, {"ca.pem": mirror.certificate})
    monkeypatch.setenv("SSL_CERT_FILE", str(home / "ca.pem"))
    monkeypatch.setenv("NO_PROXY", "localhost")
    monkeypatch.setenv("npm_config_registry", "https://npm.test/")
    for login, is_discovered in (("me:p%40ss-canary@", True), ("", False)):
        monkeypatch.setenv("PIP_INDEX_URL", f"https://{login}localhost:{mirror.server_port}/simple")
        assert (FILES in discover_download_hosts(notices.append).hosts) == is_discovered
    assert ["status 401" in notice for notice in notices] == [True]

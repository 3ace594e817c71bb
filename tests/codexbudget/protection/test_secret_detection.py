"""Extraction of secret values from files, and detection of the files that appear during a launch."""

import os
import sys

import pytest

from codexbudget import Refused
from codexbudget.protection import SecretRegistry, extract_secret_values, scan_project
from sandbox_commands import write_files


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_secret_registry_detects_new_secrets_with_either_watcher(project, monkeypatch, platform):
    write_files(project, {"old/file": ""})
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        secret_registry = SecretRegistry(project)
    secret_registry.start(scan_project(project, on_directory=secret_registry.watch_directory))
    write_files(project, {"old/.env": "KEY=first-value-1", "new/.aws/config": "secret = second-value-2"})
    assert secret_registry.redact(["first-value-1 second-value-2", 3]) == ["[redacted] [redacted]", 3]
    secret_registry.close()


def test_extract_secret_values_ignores_ordinary_values():
    ordinary = "A=true\r\nPORT=3000\r\nDB_PASSWORD=postgres\r\nMODEL=gpt-6.1-sol\r\nAUTH_URL=http://localhost:3000\r\n"
    secret = "export API_KEY='abc 12345' # mine\r\nDATABASE_URL=postgres://me:hunter2222@db/app\r\n"
    assert extract_secret_values(f"\ufeff{ordinary}{secret}".encode()) == {"abc 12345", "hunter2222"}


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("ADMIN_PASSWORD_DB=Hunter2Hunter!", "Hunter2Hunter!"),
        ("SECRET_FOR_DB=Zq8!vvLmPw", "Zq8!vvLmPw"),
        ("SESSION_SECRET=/kqzmwvbnrtyplxd", "/kqzmwvbnrtyplxd"),
        ("DB_PASS=Tr0ub4dor\t# prod", "Tr0ub4dor"),
        ("REDIS_URL=redis://:Xy/zzPq+rrTTww@h", "Xy/zzPq+rrTTww"),
        ("HOOK_URL=https://example.test/qwErTyUiOp7sDfGhJkLzXcVb", "qwErTyUiOp7sDfGhJkLzXcVb"),
        ("PARTITION_KEY=created_at\nTOKEN_HEADER=Authorization\nINPUT_KEY=input_text", None),
        ("OPENAI_DEPLOYMENT=text-embedding-3-small\nNODE_OPTIONS=--max-old-space-size=4096", None),
        ('AUTHOR=Some One\nTOKEN_TTL=86400000\n{"authError": "Something went wrong"}', None),
        ("PASSWORD_FILE=/run/secrets/db\nDB_PASSWORD=${OTHER_NAME}", None),
    ],
)
def test_extract_secret_values_considers_both_name_and_value(line, secret):
    assert extract_secret_values(line.encode()) == ({secret} if secret else set())


@pytest.mark.subprocess
def test_unlistable_directory_pauses_requests_until_it_is_listable(project, monkeypatch):
    secret_registry, original_access = SecretRegistry(project), os.access
    secret_registry.start(scan_project(project, on_directory=secret_registry.watch_directory))
    write_files(project, {"closed/.env": "KEY=first-value-1"})
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "access", lambda path, mode: "closed" not in str(path) and original_access(path, mode)
        )
        with pytest.raises(Refused, match="cannot be listed"):
            secret_registry.redact("anything")
    assert secret_registry.redact("first-value-1") == "[redacted]"
    secret_registry.close()

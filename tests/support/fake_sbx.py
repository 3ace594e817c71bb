"""A fake of `sbx` 0.49, written from its documentation.

A virtual machine is an unpacked image, entered with bubblewrap. The fake runs the commands that it receives,
and rejects what the real `sbx` is known to reject. Its state is a JSON file in the scratch home, and each
machine's disk is a directory beside that file.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

STATE_FILE = Path.home() / "sbx.json"
state = json.loads(STATE_FILE.read_text())
DISKS_DIRECTORY = Path.home() / "sbx-disks"
EXCLUDED_PATHS = "dev var usr/share usr/lib/chromium node_modules lib/codexbudget/include '*LLVM*'"
# The machine has one user, who owns the shared directories, and so cannot change groups.
SETPRIV_SCRIPT = (
    '#!/bin/sh\ntest "$*" != "${*#--reuid=1000 --regid=1000 --clear-groups }" && shift 3 && exec "$@"\n'
)


def unpack_image(image, disk):
    disk.mkdir(parents=True)
    container = subprocess.check_output(["docker", "create", image, "true"], text=True).strip()
    exclude_options = " ".join(f"--exclude={name}" for name in EXCLUDED_PATHS.split())
    unpack_script = f'docker export "$0" | tar -xC "$1" --no-same-owner {exclude_options} && docker rm "$0"'
    subprocess.run(["sh", "-c", unpack_script, container, disk], check=True)
    (disk / "usr/bin/setpriv").write_text(SETPRIV_SCRIPT)
    return str(disk)


def create_sandbox(create_argv):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for option in ("--name", "--memory", "--template"):
        parser.add_argument(option)
    parser.add_argument("--deny-network", choices=["**"])
    parser.add_argument("--skills", choices=["off"])
    parser.add_argument("--pull", choices=["never"])
    parser.add_argument("agent", choices=["shell"])
    parser.add_argument("paths", nargs="+")
    arguments = parser.parse_args(create_argv)
    if arguments.name in state["sandboxes"] or not re.fullmatch(r"[A-Za-z0-9.-]{1,63}", arguments.name):
        sys.exit("ERROR: the name is taken or invalid")
    if not re.fullmatch(r"\d+[mg]", arguments.memory):
        sys.exit("ERROR: invalid memory size")
    # A saved template serves as the disk itself, as copying it is slow.
    disk = state["templates"].get(arguments.template) or unpack_image(
        arguments.template, DISKS_DIRECTORY / arguments.name
    )
    mounts = ["--bind", disk, "/", "--dev", "/dev", "--bind", "/proc", "/proc"]
    for share in arguments.paths:
        path = share.removesuffix(":ro")
        mounts += ["--bind" if path == share else "--ro-bind", path, path]
    state["sandboxes"][arguments.name] = {"disk": disk, "mounts": mounts, "is_running": True}


def execute_command(exec_argv):
    parser = argparse.ArgumentParser()
    parser.add_argument("-i", action="store_true")
    parser.add_argument("-u", choices=["root"], required=True)
    parser.add_argument("name")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args(exec_argv)
    if "" in arguments.command:
        sys.exit("400 Bad Request: cmd element is empty")
    bwrap_argv = [state["bubblewrap"], "--unshare-user", "--unshare-net", "--uid", "1000", "--gid", "1000"]
    bwrap_argv += ["--die-with-parent", "--chdir", "/", *state["sandboxes"][arguments.name]["mounts"]]
    os.execve(bwrap_argv[0], [*bwrap_argv, *arguments.command], {"PATH": "/usr/local/bin:/usr/bin:/bin"})


argv = sys.argv[1:]
with STATE_FILE.with_suffix(".log").open("a") as log:
    print(json.dumps([argv, "SSH_AUTH_SOCK" in os.environ]), file=log)
match argv:
    case ["settings", "get", key]:
        print(state["settings"][key])
    case ["settings", "set", key, value]:
        state["settings"][key] = value
    case ["daemon", "restart"] | ["policy", "allow", "network", "--sandbox", _, _]:
        pass
    case ["mcp", "ls", "--json"]:
        print(json.dumps({"gateway": {}, "servers": [{"name": name} for name in state["servers"]]}))
    case ["ls", "--json"]:
        print(json.dumps([{"name": name} for name in state["sandboxes"]]))
    case ["template", "ls", "--json"]:
        rows = (f"images.test/library/{tag}".split(":") for tag in state["templates"])
        print(json.dumps({"images": [{"repository": name, "tag": tag} for name, tag in rows]}))
    case ["template", "save", name, tag]:
        if (machine := state["sandboxes"][name])["is_running"]:
            sys.exit("Stop it now? (y/N)")
        state["templates"][tag] = machine["disk"]
    case ["template", "rm", "--force", tag]:
        del state["templates"][tag]
    case ["create", *rest]:
        create_sandbox(rest)
    case ["exec", *rest]:
        execute_command(rest)
    case ["stop", name]:
        state["sandboxes"][name]["is_running"] = False
    case ["rm", "--force", name]:
        del state["sandboxes"][name]
    case _:
        sys.exit("ERROR: unknown command")
STATE_FILE.write_text(json.dumps(state))

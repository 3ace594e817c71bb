"""The input and output values of planning a launch that routes an agent through the relay."""

import posixpath
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class LaunchRequest:
    """The user's invocation of an agent.

    Attributes:
        arguments: The command-line arguments, without the executable.
        environment: The environment variables.
        cwd: The working directory.
        read_file: Returns the text of the settings file at a path, or an empty string if there is none.
    """

    arguments: Sequence[str]
    environment: Mapping[str, str] = attrs.field(repr=False)
    cwd: str
    read_file: Callable[[str], str] = lambda path: ""

    def resolve_agent_home(self, variable: str, default_name: str) -> str:
        """Resolve the agent's configuration directory.

        Args:
            variable: The environment variable that overrides the directory.
            default_name: The name of the default directory under `HOME`.

        Returns:
            The normalized path. A relative override is resolved against `cwd`.
        """
        default_path = posixpath.join(self.environment.get("HOME", "/"), default_name)
        return posixpath.normpath(posixpath.join(self.cwd, self.environment.get(variable) or default_path))

    def read_toml(self, path: str) -> dict[str, Any]:
        """Read a TOML settings file.

        Args:
            path: The file's path.

        Returns:
            The parsed table, or an empty dict if the file is missing or invalid.
        """
        try:
            return tomllib.loads(self.read_file(path))
        except tomllib.TOMLDecodeError:
            # The agent reports the syntax error itself, with a better message.
            return {}

    def has_flag(self, name: str) -> bool:
        """Return whether the flag `name` occurs in `arguments` before any `--`."""
        return name in takewhile(lambda argument: argument != "--", self.arguments)

    def iter_options(self, long_name: str, short_name: str | None = None) -> Iterator[tuple[slice, str]]:
        """Iterate over the occurrences of an option that takes a value, up to any `--`.

        Args:
            long_name: The long form, such as `--config`.
            short_name: The short form, such as `-c`, if there is one.

        Yields:
            The slice of `arguments` that the occurrence occupies, and its value.
        """
        for index, argument in enumerate(self.arguments):
            if argument == "--":
                return
            if argument in (long_name, short_name):
                if index + 1 < len(self.arguments):
                    yield slice(index, index + 2), self.arguments[index + 1]
            elif argument.startswith(f"{long_name}="):
                yield slice(index, index + 1), argument.partition("=")[2]
            elif short_name and argument.startswith(short_name):
                yield slice(index, index + 1), argument.removeprefix(short_name).removeprefix("=")


@attrs.frozen
class Route:
    """The upstream that an agent would call without the relay.

    Attributes:
        url: The base URL.
        subscription_url: The base URL for a subscription login, or `None` if `url` serves both.
    """

    url: str
    subscription_url: str | None = None


@attrs.frozen(kw_only=True)
class LaunchPlan:
    """The arguments, environment and files that make an agent call the relay.

    Attributes:
        arguments: The complete command-line arguments, without the executable.
        environment: The environment variables to add or replace.
        routes: The upstream for each path prefix under the relay's URL.
        files: The contents, by path, of the owner-only files that `arguments` refer to.
        failure_reason: A clause that says why the agent cannot be routed through the relay, in which case
            `arguments` are unchanged. `None` on success.
    """

    arguments: Sequence[str]
    environment: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    routes: Mapping[str, Route] = attrs.field(factory=dict)
    files: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    failure_reason: str | None = None

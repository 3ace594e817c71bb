"""Storage of the active policy file, which the user can edit, and of the copy that the owner approved."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

import attrs
lazy import tomlkit

from ... import policy as policies
from ...errors import Code, PolicyError, Refused
from ...policy import Policy, deserialize_policy, serialize_policy
from ...state_directory import StateDirectory
lazy from ...downloads import discover_download_hosts
lazy from ._review import PolicyReview

_ACTIVE_FILE: Final = "policy.toml"
_APPROVED_FILE: Final = "approved-policy.toml"
_CACHE_FILE: Final = "approved-policy.json"
MAX_LISTED_KEYS: Final = 5
"""The number of changed keys that an error message lists."""


class PolicyFiles:
    """The policy store: an editable active file and its approved copy. It is `Installation.policy`.

    Args:
        state_directory: The directory that contains the policy files.
        before_first_approval: Called under the directory's lock before the first policy is applied.

    Attributes:
        path: The path of the active policy file.
    """

    path: Path

    def __init__(self, state_directory: StateDirectory, before_first_approval: Callable[[], None]) -> None:
        self._state_directory, self._before_first_approval = state_directory, before_first_approval
        self.path = state_directory.path / _ACTIVE_FILE
        self._cached_policy: tuple[bytes, Policy] | None = None

    def exists(self) -> bool:
        """Return whether a policy has been approved."""
        return self._state_directory.read(_APPROVED_FILE) is not None

    def approved(self) -> Policy:
        """Get the approved policy, ignoring any edits to the active file.

        Returns:
            The approved policy.

        Raises:
            Refused: No policy has been approved.
            PolicyError: The approved file is invalid.
        """
        return self._get_cached_policy(self._read_approved_source())

    def get_effective(self) -> Policy:
        """Get the policy to enforce, which requires the active file to match the approved one.

        Returns:
            The approved policy.

        Raises:
            Refused: No policy has been approved, or the active file has unapproved edits.
        """
        if self._state_directory.read(_ACTIVE_FILE) == (source := self._read_approved_source()):
            return self._get_cached_policy(source)
        if edit_error := self.find_unapproved_edit():
            raise edit_error
        return self.approved()

    def find_unapproved_edit(self) -> Refused | None:
        """Detect a manual edit of the active file. Changes to comments and formatting are ignored.

        Returns:
            An error that describes the edit, for the caller to raise or display, or `None` if there is no
                edit.

        Raises:
            Refused: No policy has been approved.
        """
        if self._state_directory.read(_ACTIVE_FILE) == self._read_approved_source():
            return None
        # Take the lock: a concurrent `apply` may have written the active file but not the approved one.
        with self._state_directory.hold_lock():
            try:
                changes = self.review().changes
            except PolicyError as error:
                return Refused(Code.POLICY_EDITED, f"The active policy was edited by hand. {error.message}")
        if not changes:
            return None
        changed_keys = ", ".join(change.key for change in changes[:MAX_LISTED_KEYS]) + (
            " and more" if len(changes) > MAX_LISTED_KEYS else ""
        )
        return Refused(
            Code.POLICY_EDITED, f"{self.path} was edited by hand ({changed_keys}), so requests are paused."
        )

    def review(self, source: Path | str | None = None) -> PolicyReview:
        """Parse a candidate policy and compare it with the approved one, without applying it.

        If the approved file is missing or invalid, the changes are relative to having no policy.

        Args:
            source: The `Path` of a policy file, or TOML text. By default, it is the active file.

        Returns:
            The parsed policy with its changes and digest.

        Raises:
            PolicyError: The policy is unreadable or invalid.
            Refused: `source` is omitted, and the installation has no policy.
        """
        if source is None and not self.path.exists():
            self._read_approved_source()
        source = self.path if source is None else source
        source_bytes = source.encode() if isinstance(source, str) else _read_policy_file(source)
        name = "the policy" if isinstance(source, str) else str(source)
        text = policies.decode_policy(source_bytes, name)
        policy = policies.parse_policy(text, name)
        try:
            approved_policy = self.approved() if self.exists() else None
        except PolicyError:
            approved_policy = None
        return PolicyReview(
            policy, policies.changes(approved_policy, policy), policies.digest(policy), source_bytes, text
        )

    def add_download_hosts(self, review: PolicyReview, on_warning: Callable[[str], None]) -> PolicyReview:
        """Add the package hosts that pip and npm use on this machine to a candidate policy.

        Args:
            review: The candidate policy. Its existing `[downloads]` settings are preserved.
            on_warning: Called with a warning for each host that cannot be determined.

        Returns:
            A new review of the extended policy.
        """
        discovered_settings, document = discover_download_hosts(on_warning), tomlkit.parse(review.text)
        table = document.setdefault("downloads", {})
        for key, value in attrs.asdict(
            discovered_settings, filter=lambda _field, value: value is not None
        ).items():
            table.setdefault(key, value)
        table["hosts"] = sorted({*discovered_settings.hosts, *review.policy.downloads.hosts})
        return self.review(tomlkit.dumps(document))

    def apply(self, review: PolicyReview, *, digest: str | None = None) -> None:
        """Approve a reviewed policy, which takes effect on the next request.

        This overwrites the active file, including any manual edits. The first approval creates the ledger.

        Args:
            review: The policy to approve.
            digest: The digest that the owner reviewed, or `None` to skip that check.

        Raises:
            PolicyError: `digest` differs from `review.digest`.
        """
        review.check_digest(digest)
        with self._state_directory.hold_lock():
            if not self.exists():
                self._before_first_approval()
            self._state_directory.write(_ACTIVE_FILE, review.source)
            cache_entry = {"source": review.source.decode(), "policy": serialize_policy(review.policy)}
            self._state_directory.write(_CACHE_FILE, json.dumps(cache_entry).encode())
            self._state_directory.write(_APPROVED_FILE, review.source)

    def restore(self) -> Path | None:
        """Overwrite the active file with the approved policy, saving a copy of any manual edits.

        Returns:
            The path of the saved copy, which replaces any earlier one, or `None` if the active file was
                unchanged or missing.

        Raises:
            Refused: No policy has been approved.
        """
        with self._state_directory.hold_lock():
            approved_source, active_source = (
                self._read_approved_source(),
                self._state_directory.read(_ACTIVE_FILE),
            )
            if active_source is not None and active_source != approved_source:
                self._state_directory.write("edited-policy.toml", active_source)
            self._state_directory.write(_ACTIVE_FILE, approved_source)
        return (
            None
            if active_source in (None, approved_source)
            else self._state_directory.path / "edited-policy.toml"
        )

    def _get_cached_policy(self, source: bytes) -> Policy:
        """Return the policy for `source`, reusing the previous result if `source` is unchanged."""
        if (cached := self._cached_policy) is None or cached[0] != source:
            cached = self._cached_policy = source, self._load_policy(source)
        return cached[1]

    def _load_policy(self, source: bytes) -> Policy:
        """Load the policy from the JSON cache if the cache matches `source`, or else parse `source`."""
        # Importing the parser would take a quarter of the startup time budget of `codex-api usage`.
        with suppress(Refused, LookupError, ValueError):
            cache_entry = self._state_directory.read_json(_CACHE_FILE)
            if cache_entry["source"].encode() == source:
                return deserialize_policy(cache_entry["policy"])
        return policies.parse_policy(source, str(self._state_directory.path / _APPROVED_FILE))

    def _read_approved_text(self) -> str:
        """Return the TOML text of the approved file. Raise `Refused` if it does not exist."""
        return policies.decode_policy(self._read_approved_source(), _APPROVED_FILE)

    def _read_approved_source(self) -> bytes:
        """Return the content of the approved file. Raise `Refused` if it does not exist."""
        if (source := self._state_directory.read(_APPROVED_FILE)) is not None:
            return source
        if self.path.exists():
            next_step = "Review it with `codex-api policy check`, then run `codex-api policy apply`."
            raise Refused(
                Code.NOT_SET_UP, f"{self.path} has not been approved, so nothing is sent.", next_step
            )
        raise Refused(Code.NOT_SET_UP, "There is no policy yet, so there are no models and nothing is sent.")


def _read_policy_file(path: Path) -> bytes:
    """Read up to `MAX_POLICY_BYTES + 1` bytes of `path`, so that the parser can detect an oversized file."""
    try:
        with path.open("rb") as file:
            return file.read(policies.MAX_POLICY_BYTES + 1)
    except OSError as error:
        raise PolicyError(
            Code.POLICY_INVALID, f"{path} cannot be read: {error.strerror}.", "Check the path."
        ) from error

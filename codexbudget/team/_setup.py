"""Sets an installation up as a coordinator or a member, and moves a team's ledger to PostgreSQL."""

from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ..errors import BudgetError, Code, PolicyError, Refused
from ..installation import COORDINATOR_DIRECTORY, DATABASE_FILE, Installation, Membership, PolicyReview
from ..ledger import Ledger, SQLiteStore, TeamConfig
from ..state_directory import StateDirectory
from ..team_client import Invitation
from . import _tls
from ._team import Team


def start_team(
    installation: Installation,
    *,
    database: str | None = None,
    certificate: Path | None = None,
    key: Path | None = None,
    approve: Callable[[PolicyReview], object] | None = None,
) -> Team:
    """Make an installation a coordinator of a new or existing team. Repeating the call changes nothing.

    Args:
        installation: The owner's installation.
        database: A PostgreSQL URL, or None to keep the current ledger. An empty database receives a copy of
            this installation's ledger. If the database already has a team, this machine becomes another of
            its coordinators, and its SQLite ledger is archived without being copied.
        certificate: A PEM file with the coordinator's certificate, or None to generate one for a new team.
        key: A PEM file with the certificate's private key, or None if the key is in `certificate`.
        approve: Called with the review of an existing team's policy, if that differs from this machine's. It
            declines the policy by raising an exception. Otherwise the team's policy replaces this machine's.

    Returns:
        The owner's controls for the team.

    Raises:
        PolicyError: The team's policy differs from this machine's and `approve` is None.
        Refused: `installation` is a member's, is not set up for a new team, or does not have the team's
            certificate.
        BudgetError: `certificate`, `key` or `database` cannot be used.
    """
    installation.require_owner()
    tls_credentials = _tls.load_or_generate_credentials(certificate, key)
    existing_config = _read_team_config(installation, database)
    if database is not None and not isinstance(installation.store, SQLiteStore):
        _require_same_team(installation, existing_config)
    if existing_config is None:
        installation.policy.get_effective()
    review = installation.policy.review(existing_config.policy if existing_config else None)
    if existing_config and review.changes:
        if approve is None:
            raise PolicyError(
                Code.REVIEW_REQUIRED,
                "The team's policy differs from this machine's.",
                "Pass `approve` to review and adopt it.",
            )
        approve(review)
    if existing_config and tls_credentials.is_owner_supplied:
        if tls_credentials.certificate != existing_config.certificate:
            next_step = "Pass the team's certificate, or replace it with `codex-api team certificate`."
            raise Refused(Code.WRONG_CERTIFICATE, f"{certificate} is not the team's certificate.", next_step)
        tls_credentials.store_credentials(installation)
    if database is not None:
        _switch_to_database(installation, database, allow_existing_ledger=True)
    StateDirectory(installation.path).ensure_directory(COORDINATOR_DIRECTORY)
    installation.reopen()
    with installation.ledger.open_transaction() as transaction:
        if (team_config := transaction.team.get_config()) is None:
            certificate_pem, private_key_pem = tls_credentials.store_credentials(installation)
            team_config = TeamConfig(1, review.text, review.digest, certificate_pem, private_key_pem)
            transaction.team.save_config(team_config)
    if team_config.policy_digest != review.digest:
        raise Refused(
            Code.STALE_EDIT, "Another machine has just set the team's policy.", "Repeat the command."
        )
    if review.changes:
        if installation.policy.exists():
            installation.policy.restore()
        installation.policy.apply(review)
    _tls.create_server_context(installation, team_config)
    return Team(installation)


def move_ledger(installation: Installation, database: str) -> int:
    """Move a team's complete ledger from SQLite into an empty PostgreSQL database.

    The installation then uses the database. The SQLite file is renamed and kept in the state directory.

    Args:
        installation: The owner's installation. No launch or coordinator may be running on it.
        database: The URL of the empty database.

    Returns:
        The number of rows that were copied.

    Raises:
        BudgetError: There is no team, the ledger is in use or already in PostgreSQL, or `database` cannot
            be used.
    """
    Team(installation).report()
    if not isinstance(installation.store, SQLiteStore):
        next_step = "Copy it with pg_dump, then pass the new URL to `codex-api team init --database`."
        raise BudgetError(Code.BAD_ARGUMENT, "The ledger is in PostgreSQL already.", next_step)
    return _switch_to_database(installation, database, allow_existing_ledger=False)


def join(
    installation: Installation,
    invitation: Invitation,
    *,
    on_download_warning: Callable[[str], None] | None = None,
) -> Membership:
    """Join a team as a member, or replace an existing member's token.

    Args:
        installation: An installation with no budget of its own, or one that is already a member's.
        invitation: The invitation from the team's owner. Joining consumes its secret.
        on_download_warning: If given, a new member's policy gets the package hosts that pip and npm use on
            this machine, and this is called with a warning for each host that cannot be determined.

    Returns:
        The installation's membership.

    Raises:
        BudgetError: `installation` has its own budget.
        Refused: The invitation is used, replaced or expired, or the coordinator is unreachable or presents
            another certificate.
    """
    is_new_member = installation.membership is None
    if is_new_member and (installation.policy.exists() or installation.store.has_ledger()):
        raise BudgetError(
            Code.BAD_ARGUMENT,
            f"{installation.path} has a budget of its own, which joining would hide.",
            "Keep both: set CODEX_API_HOME to a new directory for the team, "
            "when you join and when you use it.",
        )
    Membership(StateDirectory(installation.path)).join(invitation)
    installation.reopen()
    if is_new_member and on_download_warning:
        policy_store = installation.policy
        policy_store.apply(policy_store.add_download_hosts(policy_store.review(), on_download_warning))
    assert installation.membership is not None
    return installation.membership


def _read_team_config(installation: Installation, database: str | None) -> TeamConfig | None:
    """Return the team configuration in `database`, or else in the current ledger. None if it has no team."""
    if database is None:
        installation.policy.approved()
        with installation.ledger.open_transaction() as transaction:
            return transaction.team.get_config()
    # Use a temporary rollback guard: this machine's guard must keep identifying its current ledger.
    with (
        TemporaryDirectory() as temporary_directory,
        closing(store := installation.create_postgres_store(database, Path(temporary_directory, "witness"))),
    ):
        if not store.adopt_existing_ledger():
            return None
        with Ledger(store).open_transaction() as transaction:
            return transaction.team.get_config()


def _require_same_team(installation: Installation, target_config: TeamConfig | None) -> None:
    """Raise `BudgetError` if the current ledger works and its team is not that of `target_config`.

    This prevents a mistyped URL from disconnecting a machine from a working ledger.
    """
    current_config = None
    with suppress(Refused), installation.ledger.open_transaction() as transaction:
        current_config = transaction.team.get_config()
    if current_config and (target_config is None or target_config.certificate != current_config.certificate):
        raise BudgetError(
            Code.BAD_ARGUMENT,
            f"That database has {'another' if target_config else 'no'} team, "
            "and this machine's current ledger still works.",
            "Check the URL. To change databases, copy the ledger with pg_dump first.",
        )


def _switch_to_database(installation: Installation, database_url: str, *, allow_existing_ledger: bool) -> int:
    """Make `database_url` the installation's ledger, and return the number of rows copied into it.

    A local SQLite ledger is copied, unless `allow_existing_ledger` is set and the database has a ledger. Its
    file is archived in both cases.
    """
    state_directory, current_store, row_count = StateDirectory(installation.path), installation.store, 0
    # No launch can start while the state directory is locked.
    with (
        state_directory.hold_lock(),
        closing(installation.create_postgres_store(database_url)) as target_store,
    ):
        has_ledger = allow_existing_ledger and target_store.adopt_existing_ledger()
        if not (isinstance(current_store, SQLiteStore) and current_store.has_ledger()):
            state_directory.write(DATABASE_FILE, database_url.encode())
        elif installation.runs.list_running():
            message = "A coordinator or a launch is using the ledger."
            raise BudgetError(Code.BAD_ARGUMENT, message, "End it with `codex-api stop`, and try again.")
        else:
            with current_store.open_final_transaction() as source_connection:
                if has_ledger and source_connection.execute("SELECT 1 FROM members").fetchone():
                    message = (
                        f"This installation and {target_store.display_url} each have a team, "
                        "and two teams cannot be merged."
                    )
                    raise BudgetError(Code.BAD_ARGUMENT, message, "Pass the URL of an empty database.")
                row_count = 0 if has_ledger else target_store.copy_from_sqlite(source_connection)
                state_directory.write(DATABASE_FILE, database_url.encode())
    installation.reopen()
    return row_count

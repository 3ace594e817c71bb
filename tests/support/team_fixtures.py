"""A team for tests: an owner with a running coordinator, and members with installations of their own."""

import json
import select
import ssl
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import patch

import pytest

from ccxray_core import Usage
from ccxray_core.relay import create_blocking_client
from codexbudget import Budget, Installation
from codexbudget.team import Coordinator, Invitation, Limits, join, start_team
from policies import KEY, MODEL
from postgres import get_cluster
from processes import start_codex_api


class TeamFixture:
    """An owner's installation with a running coordinator. `stack` closes what the methods open."""

    def __init__(self, owner, home, stack, notices, engine):
        self.owner, self.home, self.stack, self.notices = owner, home, stack, notices
        self.database = get_cluster().create_database() if engine == "postgresql" else None
        self.team = start_team(owner.installation, database=self.database)
        self.coordinator = stack.enter_context(Coordinator(owner.installation, on_notice=notices.append))

    def invite(self, name, tokens=5_000, project="web", url=None, **limits):
        limits = Limits(**{"daily": {} if tokens is None else {"Daily": tokens}, **limits})
        path = self.home / f"{name}.invite"
        self.team.add_member(
            name, project=project, url=url or self.coordinator.url, invite=path, limits=limits
        )
        return path

    def add_member(self, name, tokens=5_000, **options):
        invitation = Invitation.read(self.invite(name, tokens, **options))
        join(Installation(self.home / name), invitation)
        return self.stack.enter_context(closing(Budget.open(self.home / name, on_notice=self.notices.append)))

    def open_member_gateway(self, name, tokens=5_000, **options):
        return self.stack.enter_context(self.add_member(name, tokens, **options).gateway())

    def get_allocation_usage(self, name, limit="Daily"):
        return next(line for line in self.team.report().lines if (line.name, line.limit) == (name, limit))


@pytest.fixture
def engine():
    return "sqlite"


@pytest.fixture
def make_team_fixture(make_budget, home, notices, engine):
    with ExitStack() as stack:
        yield lambda **policy: TeamFixture(make_budget(**policy), home, stack, notices, engine)


@pytest.fixture
def team_fixture(make_team_fixture):
    return make_team_fixture()


def create_direct_client(link, **headers):
    """Create an HTTP client that calls the coordinator directly, with a member's credentials."""
    client = create_blocking_client(pinned_certificate=link.certificate, timeout=60)
    client.base_url = link.url
    client.headers.update(link.auth_headers | headers)
    return client


def create_pinned_ssl_context(certificate):
    """Create a TLS context for a test's own socket, which trusts only the coordinator's `certificate`."""
    context = ssl.create_default_context(cadata=certificate)
    context.check_hostname = False
    return context


@contextmanager
def start_coordinator_process(state, *arguments, port=0):
    """Run `codex-api team serve`, and yield the process with an added `url` attribute."""
    with (
        patch.dict("os.environ", CODEX_API_HOME=str(state)),
        ExitStack() as startup_stack,
    ):
        process = startup_stack.enter_context(
            start_codex_api("team", "serve", "--listen", f"127.0.0.1:{port}", "--json", *arguments)
        )
        assert select.select([process.stdout], [], [], 120)[0]
        process.url = json.loads(process.stdout.readline() or process.stderr.read())["url"]
        process_stack = startup_stack.pop_all()
    with process_stack:
        yield process


def add_coordinator_installation(team_fixture, name):
    """Create a second coordinator installation that shares the team's database."""
    installation = team_fixture.stack.enter_context(
        closing(Installation(team_fixture.home / name, clock=team_fixture.owner.installation.clock))
    )
    start_team(installation, database=team_fixture.database, approve=lambda review: None)
    installation.keys.set("openai", KEY)
    return installation


def spend_tokens(budget, tokens):
    with budget.hold(MODEL, input_tokens=tokens) as hold:
        hold.settle(Usage(input_tokens=tokens, output_tokens=0))

"""Comment-preserving edits to a policy's TOML. The result is a `PolicyReview` for the owner to apply."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from decimal import Decimal
from typing import Any, Final

import tomlkit

from ...budget import get_utc_day, parse_micro_usd
from ...errors import Code, Refused
from .._installation import Installation
from ._review import PolicyReview

_PRICES_VALID_DAYS: Final = 90
_PROVIDER_BY_PREFIX: Final = {"claude-": "anthropic", "grok-": "xai"}


class Draft:
    """An editor for a policy's TOML that preserves its comments.

    No edit takes effect until the owner applies `review` with `installation.policy.apply`.

    Args:
        installation: The installation whose policy is edited.
        review: The policy to start from. By default, it is the policy in force.

    Attributes:
        review: The edited policy, with its differences from the approved policy.

    Raises:
        Refused: `review` is omitted, and there is no approved policy or the active file has unapproved edits.
    """

    review: PolicyReview

    def __init__(self, installation: Installation, review: PolicyReview | None = None) -> None:
        self._installation, self._policy_store = installation, installation.policy
        if review is None:
            # Raise on an unapproved manual edit, so that approving this draft cannot also approve that edit.
            self._policy_store.get_effective()
        self.review = review or self._policy_store.review()

    def set_billing(self, mode: str) -> None:
        """Set the billing mode.

        Args:
            mode: `"metered"` or `"free-only"`.

        Raises:
            PolicyError: The edited policy is invalid.
        """
        with self._edit_document() as document:
            document["billing"] = mode

    def set_provider(self, model: str) -> None:
        """Set a model's provider from its name prefix, and remove its `context_window`.

        `claude-` selects Anthropic and `grok-` selects xAI. A model with any other name is unchanged.

        Args:
            model: The name of a model in the policy.

        Raises:
            PolicyError: The edited policy is invalid.
        """
        for prefix, provider in _PROVIDER_BY_PREFIX.items():
            if model.lower().startswith(prefix):
                with self._edit_document() as document:
                    document["models"][model]["provider"] = provider
                    document["models"][model].pop("context_window", None)

    def set_spending(self, *, daily_usd: object = None, monthly_usd: object = None) -> None:
        """Set dollar limits, and give each unpriced model the price library's upper prices.

        If prices are added and the policy has no `prices_valid_until`, they expire after 90 days.

        Args:
            daily_usd: The daily limit in dollars, as a number or a string. `None` leaves it unchanged.
            monthly_usd: The monthly limit in dollars, as a number or a string. `None` leaves it unchanged.

        Raises:
            BudgetError: A limit is not a valid dollar amount.
            Refused: The price library has no price for an unpriced model.
            PolicyError: The edited policy is invalid.
        """
        limits, policy = {"daily_usd": daily_usd, "monthly_usd": monthly_usd}, self.review.policy
        spending = {
            key: _to_toml_number(Decimal(parse_micro_usd(usd)) / 10**6)
            for key, usd in limits.items()
            if usd is not None
        }
        with self._edit_document() as document:
            for name, model in policy.models.items():
                if model.input_usd_per_million is not None:
                    continue
                if (prices := self._installation.get_suggested_prices(policy, name)) is None:
                    raise Refused(
                        Code.MODEL_UNPRICED,
                        f"The price library has no price for {name}.",
                        "Set its input_usd_per_million and output_usd_per_million in a --policy file.",
                    )
                document["models"][name].update({key: _to_toml_number(usd) for key, usd in prices.items()})
                if policy.spending.prices_valid_until is None:
                    today = get_utc_day(self._installation.clock.now())
                    spending["prices_valid_until"] = today + timedelta(_PRICES_VALID_DAYS)
            document.setdefault("spending", {}).update(spending)

    def choose_downloads(self, wanted: bool | None, on_problem: Callable[[str], None]) -> None:
        """Add the package hosts that pip and npm use on this machine to the `[downloads]` table.

        Args:
            wanted: Whether to add the hosts. `None` adds them only if the policy has no `[downloads]` table.
                `False` leaves an existing table unchanged, and otherwise writes one with no hosts.
            on_problem: Called with a warning for each host that cannot be determined.

        Raises:
            PolicyError: The edited policy is invalid.
        """
        has_downloads_table = "downloads" in self._parse_document()
        if wanted or (wanted is None and not has_downloads_table):
            self.review = self._policy_store.add_download_hosts(self.review, on_problem)
        elif not has_downloads_table:
            with self._edit_document() as document:
                document["downloads"] = {"hosts": []}

    @contextmanager
    def _edit_document(self) -> Iterator[Any]:
        """Yield the TOML document for modification, then validate it and replace `review`."""
        yield (document := self._parse_document())
        self.review = self._policy_store.review(tomlkit.dumps(document))

    def _parse_document(self) -> tomlkit.TOMLDocument:
        return tomlkit.parse(self.review.text)


def _to_toml_number(amount: Decimal) -> Any:
    """Convert `amount` to a TOML number through its decimal text, because a float would round it."""
    return tomlkit.value(f"{amount.normalize():f}")

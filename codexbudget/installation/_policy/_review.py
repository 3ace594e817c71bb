"""`PolicyReview`: a candidate policy as the owner sees it before approval."""

import time

import attrs

lazy from ccxray_core.prices import library_card

from ...errors import Code, PolicyError
from ...policy import Change, Policy
lazy from ...budget import ModelPricing


@attrs.frozen
class PolicyReview:
    """A validated candidate policy, with its differences from the approved policy.

    Attributes:
        policy: The parsed policy.
        changes: The settings that differ from the approved policy.
        digest: The SHA-256 digest of the settings, which ignores comments and formatting.
        source: The bytes that `policy` was parsed from, which are stored unchanged.
        text: The TOML text of `source`, without a byte order mark.
    """

    policy: Policy
    changes: list[Change]
    digest: str
    source: bytes = attrs.field(repr=False)
    text: str = attrs.field(repr=False)

    def check_digest(self, digest: str | None) -> None:
        """Check that this is the policy that the owner reviewed.

        Args:
            digest: The digest that the owner reviewed, in any letter case, or `None` to skip the check.

        Raises:
            PolicyError: `digest` differs from this policy's digest.
        """
        if digest is not None and digest.strip().lower() != self.digest:
            raise PolicyError(
                Code.REVIEW_REQUIRED, "`digest` does not match the policy's digest, so nothing was changed."
            )

    def get_price_warnings(self) -> list[str]:
        """Find the models whose policy prices are below the price catalog's.

        Policy prices take precedence, so for these models the provider's bill can exceed the ledger's total.

        Returns:
            One warning for each such model.
        """
        warnings = []
        for name in self.policy.models:
            if low_prices := ModelPricing(self.policy, name, library_card).find_prices_below_catalog(
                time.time()
            ):
                details = "; ".join(
                    f"{key} is {policy_price:f}, under the price library's {catalog_price:f}"
                    for key, (policy_price, catalog_price) in low_prices.items()
                )
                warnings.append(
                    f"For {name}, {details}. Unless you pay less than that, the bill can exceed "
                    "a dollar limit: `codex-api policy prices` suggests upper prices."
                )
        return warnings

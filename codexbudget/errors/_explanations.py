"""The meaning, the default next step and the HTTP status of each error code."""

from typing import Final

import attrs

from ._codes import Code


@attrs.frozen
class Explanation:
    """The documentation of one error code.

    Attributes:
        meaning: What the code means.
        next_step: The default advice on how to resolve the error.
        http_status: The status of the gateway's HTTP response for this code.
    """

    meaning: str
    next_step: str
    http_status: int = 402


_POLICY_CHANGE_HINT: Final = "in the policy and run `codex-api policy apply FILE`"

_EXPLANATIONS: Final = {
    Code.POOL_EXHAUSTED: Explanation(
        "The request's input plus its minimum output exceeds the tokens remaining in its pool today.",
        "Wait for the reset, or raise today's limit with `codex-api grant --tokens N`.",
    ),
    Code.SPENDING_LIMIT: Explanation(
        "The request's maximum cost exceeds the remaining daily or monthly dollar budget.",
        "Wait for the reset, or raise today's limit with `codex-api grant --usd AMOUNT`.",
    ),
    Code.RUN_LIMIT: Explanation(
        "The request exceeds the remaining tokens, dollars or requests of its run.",
        "Raise the run's limit with `codex-api grant --run last` and --tokens, --usd or --requests, "
        "or start a new session.",
    ),
    Code.ALLOCATION_EXHAUSTED: Explanation(
        "The request exceeds the remaining allocation of the team member or project.",
        "Wait for the reset, or ask the team's owner for more with `codex-api team request`.",
    ),
    Code.MODEL_UNPRICED: Explanation(
        "A dollar limit applies, and neither the policy nor the price library prices this model and tier.",
        f"Set the model's input_usd_per_million and output_usd_per_million {_POLICY_CHANGE_HINT}.",
    ),
    Code.PRICES_EXPIRED: Explanation(
        "A dollar limit applies, and the policy's prices are past their prices_valid_until.",
        f"Check the prices (`codex-api policy prices`), then set a later date {_POLICY_CHANGE_HINT}.",
    ),
    Code.REPEATED_CALL: Explanation(
        "The agent keeps making the same call and getting the same result, so it was stopped.",
        "Send a new prompt that tells it to try something else.",
    ),
    Code.REPEATED_ERROR: Explanation(
        "The run's requests keep failing in the same way, so it is paused.",
        "Fix the cause, then run `codex-api session continue`.",
    ),
    Code.DISK_LOW: Explanation(
        "The project's or the state directory's disk has less free space than controls.min_free_disk_mb.",
        "Free disk space, then try again.",
    ),
    Code.USAGE_ABOVE_HOLD: Explanation(
        "The provider billed more than its own count plus the output cap, so holds cannot be relied on.",
        "Review `codex-api reconcile`, then run `codex-api reconcile --acknowledge` to resume requests.",
    ),
    Code.FREE_USE_UNVERIFIED: Explanation(
        "Billing is free-only, and there is no current record that this account's use is free.",
        "Record it with `codex-api billing verify`, test it with `codex-api billing probe`, "
        "or accept charges with `codex-api billing metered`.",
    ),
    Code.FREE_ALLOWANCE_EXCEEDED: Explanation(
        "Billing is free-only, so a grant may use a pool's safety margin but not go past its daily_tokens.",
        "Grant less, or accept charges with `codex-api billing metered`.",
    ),
    Code.PAID_USE_SEEN: Explanation(
        "Billing is free-only, and OpenAI's Usage API shows use of the policy's models that was not free.",
        "Review `codex-api billing show`, fix the cause, and run `codex-api billing verify --acknowledge`; "
        "or accept charges with `codex-api billing metered`.",
    ),
    Code.USAGE_API_FAILED: Explanation(
        "OpenAI's Usage API could not be read completely, so its data was discarded.",
        "Try again with `codex-api billing show --refresh`.",
    ),
    Code.NOT_SET_UP: Explanation(
        "There is no approved policy yet, so there are no models and nothing is sent.",
        "Run `codex-api setup`.",
    ),
    Code.KEY_MISSING: Explanation(
        "No usable provider key is stored.",
        "Run `codex-api credentials set openai`.",
    ),
    Code.POLICY_INVALID: Explanation(
        "The policy file cannot be read, or has an unknown key, a wrong type or an impossible limit.",
        "Correct the file. `codex-api policy template` prints a valid policy.",
    ),
    Code.POLICY_EDITED: Explanation(
        "The active policy file differs from the one that was approved, so requests are paused.",
        "See the change with `codex-api policy check`, then approve it with `codex-api policy apply` "
        "or undo it with `codex-api policy restore`.",
    ),
    Code.REVIEW_REQUIRED: Explanation(
        "A change needs the owner's confirmation, or the digest of exactly what was reviewed.",
        "Run `codex-api policy check FILE`, and pass its digest to `policy apply --digest`, or use --yes.",
    ),
    Code.LEDGER_LOST: Explanation(
        "The ledger is missing, corrupt, replaced or rolled back, so today's usage is unknown.",
        "Restore the ledger, or start a new one with `codex-api reconcile --new-ledger`.",
    ),
    Code.LEDGER_TOO_NEW: Explanation(
        "A newer version of codexbudget wrote the ledger.",
        "Upgrade codexbudget.",
    ),
    Code.STATE_UNAVAILABLE: Explanation(
        "The state directory cannot be read or written, so no hold can be recorded.",
        "Check free disk space and the directory's permissions with `codex-api doctor`, then try again.",
    ),
    Code.MODEL_NOT_ALLOWED: Explanation(
        "The model is not in the policy.",
        f"Choose an approved model (/model in Codex), or add this one {_POLICY_CHANGE_HINT}.",
    ),
    Code.EFFORT_NOT_ALLOWED: Explanation(
        "The policy does not allow this reasoning effort for this model.",
        f"Choose an allowed effort (/model in Codex), or add it to reasoning_efforts {_POLICY_CHANGE_HINT}.",
    ),
    Code.TIER_NOT_ALLOWED: Explanation(
        "The request asks for a service tier other than the policy's. `auto` is never allowed.",
        f"Omit service_tier, or change defaults.service_tier {_POLICY_CHANGE_HINT}.",
    ),
    Code.FIELD_NOT_ALLOWED: Explanation(
        "The request has a field that is unknown, keeps state at the provider, or can change the bill.",
        "Omit the field, and send the whole conversation as input.",
    ),
    Code.INPUT_NOT_ALLOWED: Explanation(
        "The input has an unknown item, or refers to something that the provider would have to fetch.",
        "Send text, inline images and files, and the calls and results of client-run tools.",
    ),
    Code.TOOL_NOT_ALLOWED: Explanation(
        "The request offers a tool that the provider runs, whose use cannot be held in advance.",
        "Offer only tools that the client runs, such as function and custom tools.",
    ),
    Code.ROUTE_NOT_ALLOWED: Explanation(
        "The gateway has no such route, and it forwards no unmetered request.",
        "POST to /v1/responses, /v1/messages, /v1/chat/completions or /v1/embeddings, over HTTP.",
        404,
    ),
    Code.OUTPUT_CAP_EXCEEDED: Explanation(
        "A hold asks for more output than the policy's cap.",
        f"Ask for less, or raise max_output_tokens {_POLICY_CHANGE_HINT}.",
    ),
    Code.CONTEXT_WINDOW_EXCEEDED: Explanation(
        "The input is larger than the model's context_window in the policy.",
        "Shorten the conversation or start a new one (/new in Codex).",
    ),
    Code.TITLE_SKIPPED: Explanation(
        "Codex's request for a session title costs about as much as a step of work, so it is not sent.",
        "Nothing is needed. /rename in Codex names a session for free.",
    ),
    Code.INTERCEPTED: Explanation(
        "The request was rejected in the dashboard, or its intercept timed out. Nothing was sent.",
        "Send it again, or disarm the session in the dashboard.",
    ),
    Code.BAD_TOKEN: Explanation(
        "The request does not carry this gateway's token. Each launch has a new one.",
        "Use the token that `codex-api serve` printed as the API key.",
        401,
    ),
    Code.FOREIGN_HOST: Explanation(
        "The request's Host is not loopback, as when a web page tries to reach the gateway.",
        "Connect to 127.0.0.1 or localhost.",
        403,
    ),
    Code.BAD_REQUEST: Explanation(
        "The body is not one well-formed JSON request.",
        "Correct the request and send it again.",
        400,
    ),
    Code.BODY_TOO_LARGE: Explanation(
        "The body is over 32 MiB, as sent or after decompression.",
        "Send fewer or smaller images and files.",
        413,
    ),
    Code.GATEWAY_BUSY: Explanation(
        "1,024 requests, or 1 GiB of them, are in flight. This one was not sent.",
        "Send fewer concurrent requests.",
        503,
    ),
    Code.COUNT_FAILED: Explanation(
        "The provider did not count the input, so the request could not be held and was not sent.",
        "Try again. If it persists, check the network and the provider's status.",
    ),
    Code.PROVIDER_UNREACHABLE: Explanation(
        "The request was never sent, and nothing was charged.",
        "Check the network and the policy's base_url, then try again.",
    ),
    Code.PROVIDER_REJECTED: Explanation(
        "The provider rejected the request, and nothing was charged.",
        "Act on the provider's message. `codex-api credentials set PROVIDER` replaces a bad key.",
    ),
    Code.OUTCOME_UNCERTAIN: Explanation(
        "The request was sent but its usage was never received, so its whole hold counts today and tomorrow.",
        "You may try again. `codex-api reconcile` lists the hold, and frees it once you know the bill.",
    ),
    Code.INTERNAL_ERROR: Explanation(
        "codexbudget encountered an internal error.",
        "Try again, and please report it. CODEX_API_DEBUG=1 shows the traceback.",
        500,
    ),
    Code.PROJECT_NOT_APPROVED: Explanation(
        "The agent can change and delete everything in its project, so each directory needs approval.",
        "Run `codex-api project add` in that directory.",
    ),
    Code.PROJECT_UNSAFE: Explanation(
        "The directory is too broad to expose to an agent, or contains keys or codexbudget's own state.",
        "Start in the directory of a single project.",
    ),
    Code.SANDBOX_UNAVAILABLE: Explanation(
        "No sandbox can start here, and the agent never runs without one.",
        "`codex-api doctor` says what to install.",
    ),
    Code.SANDBOX_FAILED: Explanation(
        "The sandbox did not start as specified, or ended while a command was running.",
        "Try again. If it persists, run `codex-api doctor`.",
    ),
    Code.PROTECTION_LOST: Explanation(
        "A protected file became readable and its values cannot be redacted, so nothing leaves the sandbox.",
        "Quit and start a new session, which masks the file.",
    ),
    Code.SECRET_IN_REQUEST: Explanation(
        "A URL or a search query contains a secret, so it was not sent.",
        "Remove the secret from the request.",
    ),
    Code.HOST_NOT_APPROVED: Explanation(
        "The sandbox may reach only the exact hosts in the policy, over HTTPS.",
        f"Add the host to downloads.hosts or tools.fetch_hosts {_POLICY_CHANGE_HINT}.",
    ),
    Code.TOOL_FAILED: Explanation(
        "A page or a search result could not be fetched, or is not text of an allowed size.",
        "Try again, or try another URL.",
    ),
    Code.SEARCH_UNVERIFIED: Explanation(
        "Search is off: no provider is chosen, or nothing current shows that its plan is free.",
        "`codex-api tools status` says what is missing.",
    ),
    Code.SEARCH_EXHAUSTED: Explanation(
        "This month's free searches are used up, and there is no paid fallback.",
        "Wait for the next month, then run `codex-api tools verify`.",
    ),
    Code.SEARCH_UNCERTAIN: Explanation(
        "A search was sent and its cost is unknown or above its debit, so that provider is paused.",
        "Check the provider's dashboard, then run `codex-api tools resolve`.",
    ),
    Code.SKILL_INVALID: Explanation(
        "The directory is not a skill of plain text files within the limits, or contains more than a skill.",
        "Correct the directory, and run `codex-api skills stage` on it again.",
    ),
    Code.SKILL_CHANGED: Explanation(
        "A skill's snapshot is no longer what was reviewed, so no sandbox starts with it.",
        "Run `codex-api skills remove NAME`, then stage and approve it again.",
    ),
    Code.CHECKPOINT_CONFLICT: Explanation(
        "A file changed after the preview, so the restore stopped.",
        "Run `codex-api checkpoint preview NAME` again.",
    ),
    Code.RESTORE_INTERRUPTED: Explanation(
        "A restore was interrupted, so the project has files of two versions.",
        "Run `codex-api checkpoint recover` to finish it, or add --keep to leave the files as they are.",
    ),
    Code.COORDINATOR_UNREACHABLE: Explanation(
        "The team's coordinator does not respond, and a member sends nothing without it.",
        "Check your network, or ask the team's owner whether `codex-api team serve` is running.",
    ),
    Code.WRONG_CERTIFICATE: Explanation(
        "The server does not have the certificate that the invitation pinned, so nothing was sent to it.",
        "Ask the team's owner whether it was replaced, and if so for a new invitation.",
    ),
    Code.INVITATION_INVALID: Explanation(
        "The invitation is malformed, has been used or replaced, or is over 7 days old.",
        "Ask the team's owner for a new one, from `codex-api team member rotate`.",
        401,
    ),
    Code.NOT_A_MEMBER: Explanation(
        "The coordinator does not accept this member token: it was revoked or rotated.",
        "Ask the team's owner for a new invitation, and run `codex-api team join FILE`.",
        401,
    ),
    Code.OWNER_ONLY: Explanation(
        "This installation is a team member's. Keys, billing, limits and the ledger are the team owner's.",
        "Ask the owner. For a budget of your own, set CODEX_API_HOME to another directory.",
        403,
    ),
    Code.STALE_EDIT: Explanation(
        "The team's allocations or policy changed after they were read, so nothing was changed.",
        "Review them with `codex-api team report` or `codex-api policy check`, and repeat the command.",
    ),
    Code.BAD_ARGUMENT: Explanation(
        "A command was given a name or value that does not apply.",
        "See the command's --help.",
    ),
}


def explain(code: str) -> Explanation:
    """Look up the meaning and the next step of an error code.

    Args:
        code: A `Code` or its string value. Letter case and surrounding whitespace are ignored.

    Returns:
        The explanation of `code`.

    Raises:
        ValueError: `code` is not a known error code.
    """
    return _EXPLANATIONS[Code(code.strip().lower())]

"""Validators that the allowlists of all APIs share. Each raises `Refused` for a disallowed value."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Final

import attrs

from ccxray_core.text import escape_for_display

from ..errors import Code, Refused
from ..policy import Policy
from ._validated_request import (
    JsonObject,
    ProviderRoute,
    ValidatedRequest,
    build_malformed_error,
    encode_json,
)

# An encrypted item's size in bytes bounds its text. This covers the tokens that the provider adds to it.
_ENCRYPTED_ITEM_TOKENS: Final = 512
# The accepted names of each tier; the first is sent. `priority` is the older name of `fast`, which every
# model accepts.
_TIER_NAMES: Final = {
    "standard": ("default",),
    "fast": ("priority", "fast"),
    "flex": ("flex",),
    "ultrafast": ("ultrafast",),
}


def build_xai_route(path: str) -> ProviderRoute:
    """Return xAI's route for `path`.

    xAI has no count endpoint, adds its own prompt, and applies the output cap only to visible text.
    """
    return ProviderRoute(path=path, pad_tokens=1_024, image_tokens=16_384, caps_reasoning=False)


@attrs.frozen
class Endpoint:
    """One API that the gateway serves.

    Attributes:
        route: The path on the gateway.
        providers: The route at each provider that serves the API, by provider name.
        validate: Validates a request body. It may modify the top level of that body.
    """

    route: str
    providers: Mapping[str, ProviderRoute]
    validate: Callable[[dict[str, Any], RequestValidator], ValidatedRequest]


class RequestValidator:
    """Applies the policy to one request, and sums the extra input tokens that the request must hold.

    Attributes:
        provider: The name of the model's provider.
    """

    def __init__(self, policy: Policy, model: str, route: ProviderRoute) -> None:
        self._policy, self._model, self._route = policy, model, route
        self.provider = policy.get_model(model).provider
        self._extra_input_tokens = 0

    def check_tier(self, requested_tier: object, allowed_names: Collection[str]) -> None:
        """Refuse `requested_tier` unless it is None or one of `allowed_names`."""
        if requested_tier is not None and not (
            isinstance(requested_tier, str) and requested_tier in allowed_names
        ):
            policy_tier = self._policy.get_service_tier(self._model)
            raise Refused(
                Code.TIER_NOT_ALLOWED,
                f"Service tier {quote_value(requested_tier)} differs from the policy's tier, {policy_tier}.",
            )

    def pin_tier(self, body: dict[str, Any]) -> None:
        """Check `service_tier` in `body`, then set it to the policy's tier for OpenAI or remove it for xAI.

        Without the field, OpenAI uses the project's default tier. xAI uses the standard tier, and some of its
        models reject the field.
        """
        tier_names = _TIER_NAMES[self._policy.get_service_tier(self._model)]
        self.check_tier(body.pop("service_tier", None), tier_names)
        if self.provider == "openai":
            body["service_tier"] = tier_names[0]

    def resolve_effort(self, requested_effort: object) -> object:
        """Return the reasoning effort to send, or None to send none. Refuse a disallowed `requested_effort`.

        If the policy restricts efforts and none is requested, the policy's default is returned, because the
        provider's default may not be allowed.
        """
        allowed_efforts = self._policy.get_model(self._model).reasoning_efforts
        if allowed_efforts is None:
            return requested_effort
        if requested_effort is None:
            default_effort = self._policy.get_default_effort(self._model)
            return "xhigh" if default_effort == "ultra" else default_effort
        # `ultra` is Codex's name for delegating to subagents, for which it sends `xhigh` or `max`.
        if "ultra" in allowed_efforts:
            allowed_efforts = tuple(dict.fromkeys((*allowed_efforts, "xhigh", "max")))
        if requested_effort not in allowed_efforts:
            choices = ", ".join(allowed_efforts) or "no effort setting"
            raise Refused(
                Code.EFFORT_NOT_ALLOWED,
                f"Effort {quote_value(requested_effort)} is not allowed; {self._model} allows: {choices}.",
            )
        return requested_effort

    def pop_output_cap(self, body: dict[str, Any], *names: str, minimum: int = 1) -> int:
        """Remove the fields `names` from `body`, and return the lowest of them and the policy's cap."""
        requested_caps = (require_integer(body.pop(name, None), name, minimum) for name in names)
        return min(
            [
                self._policy.get_max_output_tokens(self._model),
                *(cap for cap in requested_caps if cap is not None),
            ]
        )

    def add_inline_image(self, url: object) -> None:
        """Require `url` to be a `data:` URL, and add the maximum tokens of one image to the hold."""
        if not (isinstance(url, str) and url.startswith("data:")):
            raise Refused(Code.INPUT_NOT_ALLOWED, "An image must be inline, as a data: URL.")
        self._extra_input_tokens += self._route.image_tokens

    def check_inline_file(self) -> None:
        """Refuse a file input unless the provider has a token count endpoint."""
        if self._route.count_path is None:
            raise Refused(
                Code.INPUT_NOT_ALLOWED,
                "A file is not allowed: this API has no token count, and file size does not bound tokens.",
                "Send the file's text instead.",
            )

    def add_encrypted_item(self) -> None:
        """Add the token overhead of one encrypted item to the hold."""
        self._extra_input_tokens += _ENCRYPTED_ITEM_TOKENS

    def build_validated_request(
        self,
        body: JsonObject,
        output_cap: int,
        build_cap_fields: Callable[[int], JsonObject],
        *,
        counted_fields: Collection[str] | None = None,
        min_output_tokens: int = 0,
        choice_count: int = 1,
    ) -> ValidatedRequest:
        """Encode a validated body, and compute the output tokens to hold.

        Args:
            body: The request fields, without the output cap.
            output_cap: The maximum output tokens of each completion.
            build_cap_fields: Returns the request fields that set an output cap.
            counted_fields: The fields that the count endpoint accepts, or None for all fields.
            min_output_tokens: The lowest cap that the API accepts for this request. The policy's minimum
                applies if it is higher.
            choice_count: The number of completions, each of which can use the whole cap.
        """
        uncapped_tokens = 0 if self._route.caps_reasoning else self._policy.get_max_output_tokens(self._model)
        min_output_tokens = min(
            output_cap, max(min_output_tokens, self._policy.get_min_output_tokens(self._model))
        )
        uncounted_fields = {
            name: value
            for name, value in body.items()
            if counted_fields is not None and name not in counted_fields
        }
        return ValidatedRequest(
            model=self._model,
            route=self._route,
            max_output_tokens=(output_cap + uncapped_tokens) * choice_count,
            min_output_tokens=(min_output_tokens + uncapped_tokens) * choice_count,
            build_cap_fields=build_cap_fields,
            choice_count=choice_count,
            uncapped_tokens=uncapped_tokens,
            counted_json=encode_json(
                {name: value for name, value in body.items() if name not in uncounted_fields}
            ),
            uncounted_json=encode_json(uncounted_fields),
            extra_input_tokens=self._extra_input_tokens,
        )


def split_names(text: str) -> frozenset[str]:
    """Return the set of the whitespace-separated names in `text`."""
    return frozenset(text.split())


def drop_unset_fields(body: dict[str, Any], fields: Collection[str]) -> None:
    """Remove those `fields` of `body` that are false or `[]`, which some clients send for unused features."""
    for name in fields:
        if body.get(name) is False or body.get(name) == []:
            del body[name]


def require_known_fields(
    fields: JsonObject, allowed: Collection[str], subject_template: str = "The field {}"
) -> None:
    """Refuse the first key of `fields` that is not in `allowed`, naming it through `subject_template`."""
    for name in fields:
        if name not in allowed:
            raise Refused(
                Code.FIELD_NOT_ALLOWED, f"{subject_template.format(quote_value(name))} is not allowed."
            )


def require_choice(value: object, allowed: Collection[str], code: Code, subject: str) -> None:
    """Refuse `value` with `code` unless it is a string in `allowed`. `subject` starts the message."""
    if not isinstance(value, str) or value not in allowed:
        raise Refused(code, f"{subject} {quote_value(value)} is not allowed.")


def require_object(value: object, description: str) -> JsonObject:
    """Return `value` if it is a JSON object, or refuse it under the name `description`."""
    if not isinstance(value, dict):
        raise build_malformed_error(f"{description} must be an object")
    return value


def require_optional_object(value: object, description: str) -> JsonObject:
    """Return `value` if it is a JSON object, or an empty object for None. Refuse anything else."""
    return {} if value is None else require_object(value, description)


def require_list(value: object, description: str) -> list[Any]:
    """Return `value` if it is a list, or an empty list for None. Refuse anything else."""
    if not isinstance(value, list | None):
        raise build_malformed_error(f"{description} must be a list")
    return value or []


def require_integer(value: object, description: str, minimum: int = 1) -> int | None:
    """Return `value` if it is None or an integer of at least `minimum`. Refuse anything else."""
    if value is None:
        return None
    if type(value) is not int:
        raise build_malformed_error(f"{description} must be an integer")
    if value < minimum:
        raise build_malformed_error(f"{description} must be at least {minimum}, got {value}")
    return value


def quote_value(value: object) -> str:
    """Quote and truncate a string `value` for a message. Return "without a name" for any other type."""
    return f'"{escape_for_display(value, 60)}"' if isinstance(value, str) else "without a name"

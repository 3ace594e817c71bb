"""A request that passed the allowlist, and its encoding for the count and generation endpoints."""

from collections.abc import Callable, Mapping
from typing import Any, Final

import attrs
import msgspec

from ..budget import Ask
from ..errors import Code, Refused

JsonObject = Mapping[str, Any]

_EMPTY_JSON_OBJECT: Final = b"{}"


@attrs.frozen(kw_only=True)
class ProviderRoute:
    """How one provider serves one API. Paths are relative to the provider's base URL.

    Attributes:
        path: The path of the endpoint.
        count_path: The path of the token count endpoint. If None, one input token is reserved for each byte
            of the body, which is an upper bound because a token is never shorter than a byte.
        pad_percent: The percentage that is added to a count that is only an estimate.
        pad_tokens: The tokens that are added for an estimate, and for text that the provider adds to the
            input.
        image_tokens: The maximum tokens of one image, which is used if there is no count endpoint.
        caps_reasoning: Whether the output cap also limits reasoning tokens.
    """

    path: str
    count_path: str | None = None
    pad_percent: int = 0
    pad_tokens: int = 0
    image_tokens: int = 0
    caps_reasoning: bool = True


def encode_json(fields: JsonObject) -> bytes:
    """Encode `fields` as JSON, or raise `Refused` if they cannot be encoded."""
    # Send a re-encoding of the validated fields, never the client's bytes, which might parse differently.
    try:
        return msgspec.json.encode(fields)
    except (UnicodeEncodeError, RecursionError) as error:
        raise build_malformed_error("it has an unpaired surrogate, or nests too deeply") from error


def build_malformed_error(reason: str) -> Refused:
    """Build the `Code.BAD_REQUEST` refusal, with `reason` as the end of its sentence."""
    return Refused(Code.BAD_REQUEST, f"The request is malformed: {reason}.")


@attrs.frozen(kw_only=True)
class ValidatedRequest:
    """A request that passed the allowlist.

    The input is encoded once, so the bytes that are sent are exactly the bytes that were counted.

    Attributes:
        model: The name of the model.
        route: The provider's paths and token padding.
        max_output_tokens: The output tokens to hold, which can be more than the cap that is sent.
        min_output_tokens: The smallest acceptable hold for the output.
        build_cap_fields: Returns the request fields that set an output cap.
        choice_count: The number of completions, each of which can use the whole cap.
        uncapped_tokens: The tokens that are held for each completion's output beyond the cap.
        counted_json: The encoded fields that go to both the count endpoint and the generation endpoint.
        uncounted_json: The encoded fields that go only to the generation endpoint.
        count_only_json: The encoded fields that go only to the count endpoint.
        extra_input_tokens: The tokens that are held for parts that can have more tokens than bytes.
        adds_usage_chunk: Whether the gate requested a stream usage chunk that the client did not.
    """

    model: str
    route: ProviderRoute
    max_output_tokens: int
    min_output_tokens: int
    build_cap_fields: Callable[[int], JsonObject] = attrs.field(repr=False)
    choice_count: int = 1
    uncapped_tokens: int = 0
    counted_json: bytes = attrs.field(repr=False)
    uncounted_json: bytes = attrs.field(default=_EMPTY_JSON_OBJECT, repr=False)
    count_only_json: bytes = attrs.field(default=_EMPTY_JSON_OBJECT, repr=False)
    extra_input_tokens: int = 0
    adds_usage_chunk: bool = False

    @property
    def count_body(self) -> bytes:
        """The JSON body for the token count endpoint."""
        return _merge_json_objects(self.counted_json, self.count_only_json)

    def build_ask(self, input_tokens: int | None) -> Ask:
        """Return the token counts to reserve, with the route's padding added to the input.

        The padding is `route.pad_percent` of the input, rounded up, plus `route.pad_tokens`.

        Args:
            input_tokens: The provider's count. None uses an upper bound: the body's size in bytes plus
                `extra_input_tokens`.
        """
        if input_tokens is None:
            input_tokens = len(self.counted_json) + len(self.uncounted_json) + self.extra_input_tokens
        percent_padding_tokens = -(-input_tokens * self.route.pad_percent // 100)
        return Ask(
            input_tokens=input_tokens + percent_padding_tokens + self.route.pad_tokens,
            max_output_tokens=self.max_output_tokens,
            min_output_tokens=self.min_output_tokens,
        )

    def compute_output_cap(self, held_output_tokens: int) -> int:
        """Return the per-completion output cap that `held_output_tokens` covers."""
        return held_output_tokens // self.choice_count - self.uncapped_tokens

    def build_body(self, output_cap: int) -> bytes:
        """Return the JSON body for the generation endpoint, with `output_cap` set."""
        return _merge_json_objects(
            self.counted_json, encode_json(self.build_cap_fields(output_cap)), self.uncounted_json
        )


def _merge_json_objects(*objects: bytes) -> bytes:
    """Concatenate encoded JSON `objects` into one. The first must not be empty, and keys must be unique."""
    extra_members = b"".join(
        b"," + json_object[1:-1] for json_object in objects[1:] if json_object != _EMPTY_JSON_OBJECT
    )
    return b"".join((memoryview(objects[0])[:-1], extra_members, b"}")) if extra_members else objects[0]

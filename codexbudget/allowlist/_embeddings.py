"""The allowlist of OpenAI's embeddings API, which has no output tokens."""

from typing import Any, Final

from ._validated_request import ProviderRoute, ValidatedRequest, build_malformed_error
from ._validation import Endpoint, RequestValidator, require_known_fields, split_names

_ALLOWED_FIELDS: Final = split_names("model input dimensions encoding_format user")


def _validate_body(body: dict[str, Any], validator: RequestValidator) -> ValidatedRequest:
    require_known_fields(body, _ALLOWED_FIELDS)
    input_value = body.get("input")
    for item in input_value if isinstance(input_value, list) else [input_value]:
        if not all(isinstance(part, str | int) for part in (item if isinstance(item, list) else [item])):
            raise build_malformed_error("input must be text, token ids, or a list of either")
    return validator.build_validated_request(body, 0, lambda _cap: {})


ENDPOINT: Final = Endpoint("/v1/embeddings", {"openai": ProviderRoute(path="/embeddings")}, _validate_body)

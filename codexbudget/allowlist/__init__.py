"""The request allowlist, with one module for each API. Anything that is not listed is refused.

Everything listed is either included in the input count or bounded by the output cap. Hosted tools,
provider-side state, remote files and options that change the price are excluded.
"""

from collections.abc import Mapping
from typing import Any, Final

from ccxray_core.wire import Api

from ..errors import Code, Refused
from ..policy import Policy
from . import _chat, _embeddings, _messages, _responses
from ._headers import build_auth_headers as build_auth_headers, filter_client_headers as filter_client_headers
from ._validated_request import ValidatedRequest as ValidatedRequest
from ._validation import Endpoint, RequestValidator

ENDPOINTS: Final[Mapping[Api, Endpoint]] = {
    "responses": _responses.ENDPOINT,
    "messages": _messages.ENDPOINT,
    "chat": _chat.ENDPOINT,
    "embeddings": _embeddings.ENDPOINT,
}


def validate_request(request: Mapping[str, Any], policy: Policy, api: Api = "responses") -> ValidatedRequest:
    """Validate a request body against the allowlist of its API and the policy.

    Args:
        request: The decoded JSON body, which is not modified. A top-level null field counts as absent.
        policy: The active policy.
        api: The API that the request was sent to.

    Returns:
        The normalized request, ready to be counted and sent.

    Raises:
        Refused: The request is malformed, or uses a model, field, input or tool that is not allowed.
    """
    endpoint, model = ENDPOINTS[api], request.get("model")
    provider = policy.get_model(model).provider
    assert isinstance(model, str)
    if provider not in endpoint.providers:
        routes = " or ".join(other.route for other in ENDPOINTS.values() if provider in other.providers)
        raise Refused(
            Code.MODEL_NOT_ALLOWED,
            f"The policy sends {model} to {provider}, which has no {endpoint.route}.",
            f"Use {routes}, or choose another model.",
        )
    # A client may send null for each field that it does not use.
    non_null_fields = {name: value for name, value in request.items() if value is not None}
    return endpoint.validate(non_null_fields, RequestValidator(policy, model, endpoint.providers[provider]))

"""The streaming HTTP and WebSocket relay, its gate and interceptor protocols, and its recorder."""

lazy from ._client import (
    create_blocking_client as create_blocking_client,
    create_pinned_client as create_pinned_client,
    open_upstream_client as open_upstream_client,
)
lazy from ._exchange import TokenBinding as TokenBinding
lazy from ._http import (
    Request as Request,
    Response as Response,
    parse_bearer_token as parse_bearer_token,
    remove_hop_by_hop_headers as remove_hop_by_hop_headers,
)
lazy from ._http_server import build_json_response as build_json_response, serve_http as serve_http
lazy from ._inbound import (
    Upload as Upload,
    compare_tokens as compare_tokens,
    has_loopback_host as has_loopback_host,
    parse_request_head as parse_request_head,
)
lazy from ._protocols import (
    AdmittedRequest as AdmittedRequest,
    Gate as Gate,
    PassThrough as PassThrough,
    RelayFailure as RelayFailure,
    RelayFailureKind as RelayFailureKind,
    ResponseFetcher as ResponseFetcher,
    UpstreamResult as UpstreamResult,
)
lazy from ._recorder import (
    Recorder as Recorder,
    RecorderHandle as RecorderHandle,
    open_recorder as open_recorder,
)
lazy from ._relay import Relay as Relay, open_relay as open_relay, serve_relay as serve_relay
lazy from ._upstream import UpstreamClient as UpstreamClient, UpstreamError as UpstreamError

"""Parser for the request bodies of the Messages, Responses and Chat Completions APIs."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any, Final

import attrs
import msgspec

from ..turn import Prompt, ToolResult, ToolSchema
from ._bodies import as_list, as_object, as_text, parse_json_object
from .tools import convert_chat_result, parse_tool_result

_INSTRUCTION_ROLES: Final = ("system", "developer")
# This system block differs in every conversation. Keeping it would make each a new prompt version.
_BILLING_HEADER_PREFIX: Final = "x-anthropic-billing-header:"


@attrs.frozen(kw_only=True)
class ModelRequest:
    """A parsed inference request.

    Attributes:
        fields: The decoded JSON body, which is empty if the body is invalid.
        prompt: The system prompt and tool schemas, or `None` if the request has neither, as when it continues
            an earlier response.
        texts: The role and text of each user, system and developer content part, in order.
        results: The tool results after the model's last output. An earlier request carried the others.
    """

    fields: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    prompt: Prompt | None = None
    texts: tuple[tuple[str, str], ...] = attrs.field(default=(), repr=False)
    results: tuple[ToolResult, ...] = ()

    @property
    def model(self) -> str | None:
        """The requested model, or `None` if the request names none."""
        return as_text(self.fields.get("model"))

    @property
    def previous_response_id(self) -> str | None:
        """The id of the response that this request continues, or `None`."""
        return as_text(self.fields.get("previous_response_id"))

    @property
    def is_prewarm(self) -> bool:
        """Whether the request only warms up the connection (`generate` is false)."""
        return self.fields.get("generate") is False

    def get_texts(self, role: str) -> list[str]:
        """Select the texts of one role.

        Args:
            role: `user`, `system` or `developer`.

        Returns:
            The matching entries of `texts`, in order.
        """
        return [text for text_role, text in self.texts if text_role == role]


def parse_request(body: bytes | Mapping[str, Any], agent: str | None = None) -> ModelRequest:
    """Parse a Messages, Responses or Chat Completions request.

    Args:
        body: The request body, as JSON bytes or already decoded.
        agent: The name of the agent that sent the request, which selects the format of exit codes in tool
            results. `None` accepts every known format.

    Returns:
        The parsed request. Missing or malformed parts are omitted.
    """
    fields = parse_json_object(body) if isinstance(body, bytes) else body
    items = [item for item in get_conversation_items(fields) if isinstance(item, dict)]
    return ModelRequest(
        fields=fields,
        prompt=_parse_prompt(fields, items),
        texts=tuple(
            (item["role"], text)
            for item in items
            if item.get("role") in ("user", *_INSTRUCTION_ROLES)
            for text in extract_texts(item.get("content"))
        ),
        results=tuple(_parse_new_results(fields, agent)),
    )


def get_conversation_items(fields: Mapping[str, Any]) -> list[Any]:
    """Return the request's `messages` or `input` as a list. A string becomes one user message."""
    conversation = fields.get("messages", fields.get("input"))
    return (
        [{"role": "user", "content": conversation}]
        if isinstance(conversation, str)
        else as_list(conversation)
    )


def get_new_items(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Select the conversation items that no earlier request of the conversation carried.

    Args:
        fields: The decoded request body.

    Returns:
        The items that follow the model's last output, in order.
    """
    newest_first = map(as_object, reversed(get_conversation_items(fields)))
    return list(takewhile(_is_client_item, newest_first))[::-1]


def _is_client_item(item: Mapping[str, Any]) -> bool:
    """Return whether the client, and not the model, produced the conversation item `item`."""
    return item.get("role") != "assistant" and not str(item.get("type")).endswith(("_call", "reasoning"))


def extract_texts(content: object) -> list[str]:
    """Return the texts in `content`, which is a string or a list of content parts."""
    if isinstance(content, str):
        return [content]
    return [text for part in as_list(content) if (text := as_text(as_object(part).get("text")))]


def _parse_prompt(fields: Mapping[str, Any], items: list[dict[str, Any]]) -> Prompt | None:
    """Collect the system prompt and tool schemas, or return `None` if the request has neither."""
    system_texts = extract_texts(fields.get("system", fields.get("instructions")))
    for item in takewhile(lambda item: item.get("role") in _INSTRUCTION_ROLES, items):
        system_texts += extract_texts(item.get("content"))
    tool_containers = [fields, *(item for item in items if "tools" in item)]
    tools = {tool.name: tool for container in tool_containers for tool in _iter_tool_schemas(container)}
    if not system_texts and not tools:
        return None
    text = "\n\n".join(part for part in system_texts if not part.startswith(_BILLING_HEADER_PREFIX))
    return Prompt(system=text, tools=tuple(tools.values()))


def _iter_tool_schemas(container: Mapping[str, Any], prefix: str = "") -> Iterator[ToolSchema]:
    """Yield a schema for each entry of `container["tools"]`, flattening one level of namespaces."""
    # A tool returned by a tool search is in the context, although `defer_loading` stays true.
    is_search_result = container.get("type") == "tool_search_output"
    for tool in map(as_object, as_list(container.get("tools"))):
        tool_type = as_text(tool.get("type")) or ""
        # Chat Completions nests the name in an object keyed by `tool_type`.
        name = prefix + (as_text((as_object(tool.get(tool_type)) or tool).get("name")) or tool_type)
        if tool_type == "namespace" and not prefix:
            namespace_prefix = f"{name.removesuffix('__')}__" if name.startswith("mcp__") else f"{name}."
            for schema in _iter_tool_schemas({**container, "tools": tool.get("tools")}, namespace_prefix):
                yield attrs.evolve(schema, name=schema.name.removeprefix("functions."))
        else:
            yield ToolSchema(
                name=name,
                server=name.split("__")[1] if name.startswith("mcp__") else None,
                size_bytes=len(msgspec.json.encode(tool)),
                is_deferred=tool.get("defer_loading") is True and not is_search_result,
            )


def _parse_new_results(fields: Mapping[str, Any], agent: str | None) -> Iterable[ToolResult]:
    """Parse the tool results that follow the model's last output in the request `fields`."""
    parts = (
        as_object(part)
        for item in map(convert_chat_result, get_new_items(fields))
        for part in (item, *as_list(item.get("content")))
    )
    return filter(None, (parse_tool_result(part, agent) for part in parts))

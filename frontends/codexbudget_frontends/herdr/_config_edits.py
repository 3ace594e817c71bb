"""Adds and removes the plugin's sidebar rows and key bindings in the text of Herdr's config. No I/O.

Removal reverts exactly the lines that were changed, so the rest of the text is restored byte for byte. If the
user has since edited those lines, it falls back to deleting the plugin's values from the parsed document.
"""

import difflib
import re
import tomllib
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from typing import Any, Final

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array, InlineTable

from ccxray_core.agents import AGENTS

from ._badge import SIDEBAR_ROWS, TOKEN_PREFIX
from ._client import PLUGIN_ID

ACTIONS_BY_KEY: Final = {"prefix+m": "mission-control", "prefix+shift+m": "quick-start"}

_SIDEBAR_TABLE_PATH: Final = ("ui", "sidebar", "agents")
_DEFAULT_ROWS_0_8: Final = [["state_icon", "workspace", "tab"], ["agent"]]
_DEFAULT_ROWS_0_9: Final = [["state_icon", "machine", "workspace", "tab"], ["agent"]]

TomlTable = MutableMapping[str, Any]


def has_badge_rows(text: str) -> bool:
    return any(
        _is_plugin_token(token)
        for rows in _find_row_lists(tomllib.loads(text))
        for row in rows
        for token in row
    )


def find_bound_keys(text: str) -> dict[str, str]:
    """Return the key of each bound plugin action, whether the plugin or the user bound it."""
    return {
        action: binding.get("key", "")
        for binding in _parse_bindings(text)
        if (action := _get_plugin_action(binding))
    }


def find_installed_keys(text: str) -> list[str]:
    """Return the keys that the plugin bound. The user's bindings for its actions are excluded."""
    return [binding.get("key", "") for binding in _parse_bindings(text) if _is_installed_binding(binding)]


def find_conflicting_keys(text: str) -> list[str]:
    """Return the plugin's default keys that are bound to something else and so are not installed."""
    used_keys = {
        key.replace(" ", "").lower() for key in _iter_strings(_get_nested_table(tomllib.loads(text), "keys"))
    }
    return [
        key
        for key, action in ACTIONS_BY_KEY.items()
        if key in used_keys and action not in find_bound_keys(text)
    ]


def has_toasts_enabled(text: str) -> bool:
    return bool(_get_nested_table(tomllib.loads(text), "ui", "toast").get("delivery", "off") != "off")


def add_badge_rows(text: str, herdr_version: tuple[int, ...]) -> str:
    """Return `text` with the badge rows appended to each sidebar row list, unless a list has them.

    If `text` sets no common rows, the defaults of `herdr_version` are written before the badge rows.
    """
    if has_badge_rows(text):
        return text
    document = tomlkit.parse(text)
    # A list in `rows_by_agent` replaces the common list, so every list needs the badge rows.
    for rows in _find_row_lists(document):
        rows.extend(_build_badge_rows())
    if "rows" in _get_nested_table(document, *_SIDEBAR_TABLE_PATH):
        return document.as_string()
    # Setting `rows` replaces Herdr's default rows, so write those explicitly first.
    rows = tomlkit.array().multiline(True)
    rows.extend(
        [*(_DEFAULT_ROWS_0_9 if herdr_version >= (0, 9) else _DEFAULT_ROWS_0_8), *_build_badge_rows()]
    )
    if appended_text := _try_append_tables(
        document.as_string(), {"ui": {"sidebar": {"agents": {"rows": rows}}}}
    ):
        return appended_text
    _set_nested_value(document, (*_SIDEBAR_TABLE_PATH, "rows"), rows)
    return document.as_string()


def add_key_bindings(text: str) -> str:
    """Return `text` with a binding for each default key that is free and whose action is unbound."""
    new_bindings = [
        {
            "key": key,
            "type": "plugin_action",
            "command": f"{PLUGIN_ID}.{action}",
            "description": _format_binding_description(action),
        }
        for key, action in ACTIONS_BY_KEY.items()
        if key not in find_conflicting_keys(text) and action not in find_bound_keys(text)
    ]
    if not new_bindings:
        return text
    if appended_text := _try_append_tables(text, {"keys": {"command": new_bindings}}):
        return appended_text
    document, inline_bindings = tomlkit.parse(text), _build_array(map(_build_inline_table, new_bindings))
    if "command" in _get_nested_table(document, "keys"):
        _get_nested_table(document, "keys")["command"].extend(inline_bindings)
    else:
        _set_nested_value(document, ("keys", "command"), inline_bindings)
    return document.as_string()


def remove_badge_rows(text: str, text_before: str | None, text_after: str | None) -> str:
    """Return `text` without the badge rows.

    `text_before` and `text_after` are the texts before and after installation, or None if not recorded.
    """
    document = tomlkit.parse(text)
    for rows in _find_row_lists(document):
        for row_index in reversed(range(len(rows))):
            plugin_token_indexes = [
                token_index for token_index, token in enumerate(rows[row_index]) if _is_plugin_token(token)
            ]
            if plugin_token_indexes and len(plugin_token_indexes) == len(rows[row_index]):
                del rows[row_index]
                continue
            for token_index in reversed(plugin_token_indexes):
                del rows[row_index][token_index]
    had_user_rows = "rows" in _get_nested_table(tomllib.loads(text_before or ""), *_SIDEBAR_TABLE_PATH)
    if not had_user_rows and _get_nested_table(document, *_SIDEBAR_TABLE_PATH).get("rows") in (
        _DEFAULT_ROWS_0_8,
        _DEFAULT_ROWS_0_9,
    ):
        del _get_nested_table(document, *_SIDEBAR_TABLE_PATH)["rows"]
    return _revert_edit(
        _remove_empty_table_header("[ui.sidebar.agents]", document.as_string()), text, text_before, text_after
    )


def remove_key_bindings(text: str, text_before: str | None, text_after: str | None) -> str:
    """Return `text` without the key bindings that the plugin added.

    `text_before` and `text_after` are the texts before and after installation, or None if not recorded.
    """
    document = tomlkit.parse(text)
    bindings = _get_nested_table(document, "keys").get("command", [])
    for index in reversed(
        [binding_index for binding_index, binding in enumerate(bindings) if _is_installed_binding(binding)]
    ):
        if isinstance(bindings, Array):
            del bindings[index]
        else:
            bindings[index].clear()
    return _revert_edit(
        _remove_empty_table_header("[[keys.command]]", document.as_string()), text, text_before, text_after
    )


def _remove_empty_table_header(header: str, text: str) -> str:
    """Remove each `header` line in `text` whose table is empty.

    Deleting the table with tomlkit would also delete the comments below it, which belong to the next table.
    """
    return re.sub(
        rf"(?m)^\n?{re.escape(header)}\n(?=(?:[ \t]*(?:#.*)?\n)*+[ \t]*(?:\[|(?:#.*)?\Z))", "", text
    )


def _revert_edit(fallback_text: str, text: str, text_before: str | None, text_after: str | None) -> str:
    """Return `text` with the edit from `text_before` to `text_after` reverted line by line.

    Return `fallback_text` instead if the edit was not recorded, or if the reverted text does not parse to the
    same settings as `fallback_text`.
    """
    if text_before is None or text_after is None:
        return fallback_text
    if text == text_after:
        return text_before
    old_lines, new_lines = text_before.splitlines(keepends=True), text_after.splitlines(keepends=True)
    opcodes = difflib.SequenceMatcher(None, old_lines, new_lines, autojunk=False).get_opcodes()
    for tag, old_start, old_end, new_start, new_end in opcodes:
        if tag != "equal" and (inserted_text := "".join(new_lines[new_start:new_end])):
            text = text.replace(inserted_text, "".join(old_lines[old_start:old_end]), 1)
    with suppress(tomllib.TOMLDecodeError):
        if _prune_empty_containers(tomllib.loads(text)) == _prune_empty_containers(
            tomllib.loads(fallback_text)
        ):
            return text
    return fallback_text


def _prune_empty_containers(value: Any) -> Any:
    """Return `value` without its empty tables and lists, which have no effect on the settings."""
    if not isinstance(value, dict):
        return value
    return {
        key: pruned_child
        for key, child in value.items()
        if (pruned_child := _prune_empty_containers(child)) not in ({}, [])
    }


def _try_append_tables(text: str, tables: dict[str, Any]) -> str | None:
    """Return `text` with `tables` appended, or None if they conflict with tables that it defines."""
    separator = "" if not text else "\n" if text.endswith("\n") else "\n\n"
    with suppress(tomllib.TOMLDecodeError, TOMLKitError):
        tomllib.loads(appended_text := text + separator + tomlkit.dumps(tables))
        tomlkit.parse(appended_text)
        return appended_text
    return None


def _set_nested_value(table: TomlTable, path: tuple[str, ...], value: object) -> None:
    """Add `value` at the new key `path` in `table`, creating missing parents as inline tables."""
    if path[0] in table:
        _set_nested_value(table[path[0]], path[1:], value)
        return
    for name in reversed(path[1:]):
        value = _build_inline_table({name: value})
    table[path[0]] = value


def _get_nested_table(table: TomlTable, *path: str) -> TomlTable:
    """Return the table at the key `path` in `table`, or an empty one if it is missing."""
    for name in path:
        table = table.get(name, {})
    return table


def _find_row_lists(document: TomlTable) -> list[Any]:
    """Return the common sidebar row list and each supported agent's list, where they are set."""
    sidebar = _get_nested_table(document, *_SIDEBAR_TABLE_PATH)
    row_lists = [
        sidebar.get("rows"),
        *(_get_nested_table(sidebar, "rows_by_agent").get(agent) for agent in AGENTS),
    ]
    return [rows for rows in row_lists if rows is not None]


def _build_badge_rows() -> list[Array]:
    return [
        _build_array(_build_inline_table({"token": f"${name}", **style}) for name, style in row.items())
        for row in SIDEBAR_ROWS
    ]


def _build_array(items: Iterator[InlineTable]) -> Array:
    (array := tomlkit.array()).extend(items)
    return array


def _build_inline_table(fields: dict[str, Any]) -> InlineTable:
    (table := tomlkit.inline_table()).update(fields)
    return table


def _is_plugin_token(token: object) -> bool:
    return str(token.get("token") if isinstance(token, dict) else token).startswith(f"${TOKEN_PREFIX}")


def _parse_bindings(text: str) -> list[dict[str, Any]]:
    return list(_get_nested_table(tomllib.loads(text), "keys").get("command", []))


def _get_plugin_action(binding: dict[str, Any]) -> str | None:
    """Return the id of the plugin action that `binding` invokes, or None for any other command."""
    plugin_id, _, action = str(binding.get("command")).rpartition(".")
    return action if plugin_id == PLUGIN_ID else None


def _format_binding_description(action: str) -> str:
    """Return the description that is stored in the config to mark a binding as the plugin's."""
    return f"ccxray {action.replace('-', ' ')}"


def _is_installed_binding(binding: dict[str, Any]) -> bool:
    """Return whether the plugin added `binding`, as identified by its action and description."""
    action = _get_plugin_action(binding) or ""
    has_plugin_description = binding.get("description") == _format_binding_description(action)
    return action in ACTIONS_BY_KEY.values() and has_plugin_description


def _iter_strings(value: object) -> Iterator[str]:
    """Yield every string value in `value`, recursively."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(child)

"""Parsing of tool calls and tool results, for every agent."""

import json

import pytest

from ccxray_core.wire.tools import parse_tool_call, parse_tool_result


def parse_script_call(source):
    return parse_tool_call({"type": "custom_tool_call", "call_id": "c", "name": "exec", "input": source})


def parse_output(value, agent=None):
    return parse_tool_result({"type": "function_call_output", "call_id": "c", "output": value}, agent)


def build_text_parts(*texts):
    return [
        {"type": "input_text", "text": text if isinstance(text, str) else json.dumps(text)} for text in texts
    ]


@pytest.mark.parametrize(
    ("item", "name"),
    [
        ({"type": "function_call", "name": "exec_command"}, "Bash"),
        ({"type": "function_call", "name": "write_stdin", "namespace": "functions"}, "Bash"),
        ({"type": "function_call", "name": "run_terminal_command"}, "Bash"),
        ({"type": "function_call", "name": "exec", "arguments": '{"cmd": "ls"}'}, "Bash"),
        ({"type": "local_shell_call"}, "Bash"),
        ({"type": "custom_tool_call", "name": "apply_patch", "input": "tools.shell()"}, "Edit"),
        ({"type": "function_call", "name": "search_replace"}, "Edit"),
        ({"type": "function_call", "name": "shell", "namespace": "mcp__demo"}, "mcp__demo__shell"),
        ({"type": "function_call", "name": "echo", "namespace": "mcp__demo__"}, "mcp__demo__echo"),
        ({"type": "mcp_call", "name": "echo", "server_label": "demo"}, "mcp__demo__echo"),
        ({"type": "function_call", "name": "spawn_agent", "namespace": "collaboration"}, "spawn_agent"),
        ({"type": "function_call", "name": "use_tool", "arguments": '{"tool_name": "a__b"}'}, "a__b"),
        ({"type": "function_call", "name": "use_tool", "arguments": '{"tool_na'}, "use_tool"),
        ({"type": "web_search_call"}, "web_search"),
        ({"type": "tool_use", "name": "MultiEdit", "input": {}}, "Edit"),
        ({"type": "tool_use", "name": "mcp__demo__echo", "input": {}}, "mcp__demo__echo"),
    ],
)
def test_parse_tool_call_normalizes_names_across_agents(item, name):
    call = parse_tool_call({"id": "c", **item})
    assert (call.call_id, call.counts_as, call.is_lower_bound) == ("c", (name,), False)


def test_parse_tool_call_extracts_skill_name():
    call = parse_tool_call({"type": "tool_use", "id": "t", "name": "Skill", "input": {"skill": "review"}})
    assert (call.counts_as, call.skill, call.arguments) == (("Skill",), "review", '{"skill":"review"}')


@pytest.mark.parametrize("item", [{}, {"type": 3}, {"type": "message"}, {"type": "text", "call_id": "c"}])
def test_other_items_parse_as_neither_call_nor_result(item):
    assert (parse_tool_call(item), parse_tool_result(item)) == (None, None)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (
            "tools.mcp__a__b({}); text(await tools.exec_command({})); tools.write_stdin()",
            "mcp__a__b Bash Bash",
        ),
        ('tools.apply_patch("+ tools.shell()\\" tools.shell()")', "Edit"),
        ("// tools.a()\n/* tools.b() */ tools /* x */ . c ()", "c"),
        ("`tools.a() ${tools.b(`${ {x: tools.c()} } tools.d()`)} \\${tools.e()}`; tools.f()", "b c f"),
        ("x = /tools.a()[/']/; tools.b()", "b"),
        ("if (x) /'/.test(y); tools.a()", "a"),
        ("x = (a) / tools.a() / b[0] / tools.b() / i++ / tools.c() / 2", "a b c"),
        ("tools['a'](); tools?.b?.(); tools?.[`c`](); [...tools.d()]; globalThis.tools.e()", "a b c d e"),
        ("my.tools.a(); mytools.b(); tools.c; tools[name](); x ? tools.d() : 0", "d"),
    ],
)
def test_script_counts_as_tool_calls_in_its_code(source, names):
    call = parse_script_call(source)
    assert (call.counts_as, call.is_lower_bound) == (tuple(names.split()), False)


def test_script_without_recognized_call_is_lower_bound():
    call = parse_script_call("const run = tools[pick()]; run('tools.shell()')")
    assert (call.counts_as, call.is_lower_bound) == (("exec",), True)


@pytest.mark.parametrize("fragment", ["=/[", "`${", "'\\", "/*", "(", "})", "tools.", "=/\\"])
def test_long_malformed_script_is_scanned_to_its_end(fragment):
    assert parse_script_call("tools.a();" + fragment * 100_000).counts_as == ("a",)


@pytest.mark.parametrize(
    ("value", "failures"),
    [
        ("Chunk ID: 1\nWall time: 0.1 seconds\nProcess exited with code 2\nOutput:\n", 1),
        (
            "Process exited with code 0\nOutput:\nProcess exited with code 1\nEXIT_CODE=1",
            0,
        ),
        ("Wall time: 9 seconds\nProcess running with session ID 4\nOutput:\nEXIT_CODE=1", None),
        ("Wall time: 1 seconds\nOutput:\nProcess exited with code 1\n", None),
        ("Exit code: 1\nWall time: 0 seconds\nOutput:\n", 1),
        ('{"output":"","metadata":{"exit_code":127}}', 1),
        ("apply_patch verification failed: no such file", 1),
        (build_text_parts("Script completed\n", {"exit_code": 0, "output": '{"exit_code":1}'}), 0),
        (build_text_parts("Script completed\n", {"exit_code": 2}, {"exit_code": 0}, {"isError": True}), 2),
        (json.dumps(build_text_parts("Script completed\n", {"exit_code": -1})), 1),
        (build_text_parts("Script completed\n", {}), None),
        (build_text_parts("Script running with cell ID 1\n", {"exit_code": 0}), None),
        (build_text_parts("Script failed\n", "TypeError"), 1),
        ([{"stdout": "", "outcome": {"type": "exit", "exit_code": 3}}], 1),
        ("exit: 0\nexit: 1\n", 0),
        ("exit: 2\nno such file\n", 1),
        ("exit: 0\nEXIT_CODE=4\n", 1),
        ("error: failed", None),
        (7, None),
    ],
)
def test_failure_count_comes_only_from_client_status_text(value, failures):
    assert parse_output(value).failures == failures


def test_status_format_of_one_agent_is_ignored_for_another():
    assert parse_output("exit: 1\n", "codex").failures is None
    assert parse_output("Exit code: 1\n", "grok").failures is None


@pytest.mark.parametrize(("flag", "failures"), [({}, 0), ({"is_error": True}, 1), ({"is_error": "x"}, None)])
def test_claude_result_uses_error_flag_and_size_excludes_images(flag, failures):
    content = [{"type": "text", "text": "né"}, {"type": "image", "source": {"data": "A" * 99}}]
    result = parse_tool_result({"type": "tool_result", "tool_use_id": "t", "content": content, **flag})
    assert (result.call_id, result.failures, result.size_bytes) == ("t", failures, 3)

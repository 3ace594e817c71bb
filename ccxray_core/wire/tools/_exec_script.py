"""Detection of tool calls in the JavaScript that Codex's `exec` tool runs.

This is a lexer, not a parser: it skips strings, comments, template literals and regular expressions, and
reports each call site of the form `tools.NAME(`. Every pattern is possessive and none fails twice on the same
text, so the running time is linear for any input.
"""

import re
from typing import Final

_TOKEN_PATTERN: Final = re.compile(
    r"""
      (?P<comment> //[^\n\r\u2028\u2029]*+ | /\*(?:[^*]++|\*(?!/))*+(?:\*/)? )
    | (?P<string> "(?:[^"\\\n]++|\\\r?.)*+"? | '(?:[^'\\\n]++|\\\r?.)*+'? )
    | (?P<identifier> [\w$]++ )
    | (?P<punctuator> \.\.\. | \?\. | \+\+ | -- | \S )
    """,
    re.VERBOSE | re.DOTALL,
)
_IDENTIFIER_PATTERN: Final = re.compile(r"[\w$]+")
_TEMPLATE_TEXT_PATTERN: Final = re.compile(r"(?:[^`\\$]++|\\.|\$(?!\{))*+(\$\{|`)?", re.DOTALL)
_REGEX_BODY_PATTERN: Final = re.compile(r"(?:[^/\\\[\n]++|\\.|\[(?:[^\]\\\n]++|\\.)*+\]?)*+(/)?")
# After one of these keywords, `/` starts a regular expression. After any other identifier, it is division.
_EXPRESSION_KEYWORDS: Final = frozenset(
    {"await", "case", "delete", "do", "else", "in", "instanceof", "of", "return", "typeof", "void", "yield"}
)
_CONDITION_KEYWORDS: Final = frozenset({"if", "for", "while"})
_MEMBER_OPERATORS: Final = (".", "?.")
_LITERAL_PLACEHOLDER: Final = "''"


def find_called_tools(script: str) -> list[str]:
    """Return the tool name of each call site in `script`, in source order."""
    tool_names: list[str] = []
    recent_tokens = [""] * 8
    """The last eight tokens, which is the longest lookbehind that `_match_callee` needs."""
    brace_stack: list[bool] = []
    """For each open brace, whether its closing brace resumes a template literal."""
    parenthesis_stack: list[bool] = []
    """For each open parenthesis, whether a statement follows its closing parenthesis."""
    offset = failed_regex_end = 0
    expects_value = True
    while match := _TOKEN_PATTERN.search(script, offset):
        offset, token = match.end(), match[0]
        if match.lastgroup == "comment":
            continue
        is_value_position, expects_value = expects_value, match.lastgroup == "punctuator"
        if match.lastgroup == "identifier":
            expects_value = token in _EXPRESSION_KEYWORDS and recent_tokens[-1] not in _MEMBER_OPERATORS
        elif token == "(":
            parenthesis_stack.append(recent_tokens[-1] in _CONDITION_KEYWORDS)
            if tool_name := _match_callee(recent_tokens):
                tool_names.append(tool_name)
        elif token == ")":
            expects_value = bool(parenthesis_stack) and parenthesis_stack.pop()
        elif token in ("]", "++", "--"):
            expects_value = False
        elif token == "{":
            brace_stack.append(False)
        elif token == "`" or (token == "}" and brace_stack and brace_stack.pop()):
            template_match = _TEMPLATE_TEXT_PATTERN.match(script, offset)
            assert template_match
            offset, expects_value = template_match.end(), template_match[1] == "${"
            if expects_value:
                brace_stack.append(True)
            token = "{" if expects_value else token + template_match[0]
        elif token == "/" and is_value_position and offset > failed_regex_end:
            regex_match = _REGEX_BODY_PATTERN.match(script, offset)
            assert regex_match
            if regex_match[1]:
                offset, token, expects_value = regex_match.end(), _LITERAL_PLACEHOLDER, False
            else:
                failed_regex_end = regex_match.end()
        recent_tokens.append(token)
        del recent_tokens[0]
    return tool_names


def _match_callee(tokens: list[str]) -> str | None:
    """Return NAME if `tokens` end in the global `tools.NAME` or `tools["NAME"]`, and otherwise `None`."""
    if "tools" not in tokens:
        return None
    preceding_tokens = tokens[:-1] if tokens[-1] == "?." else tokens
    if preceding_tokens[-2] in _MEMBER_OPERATORS and _IDENTIFIER_PATTERN.fullmatch(preceding_tokens[-1]):
        name, preceding_tokens = preceding_tokens[-1], preceding_tokens[:-2]
    elif (
        preceding_tokens[-1] == "]"
        and preceding_tokens[-3] == "["
        and preceding_tokens[-2].startswith(("'", '"', "`"))
    ):
        name, preceding_tokens = (
            preceding_tokens[-2][1:-1],
            preceding_tokens[:-4] if preceding_tokens[-4] == "?." else preceding_tokens[:-3],
        )
    else:
        return None
    is_global = preceding_tokens[-2] not in _MEMBER_OPERATORS or preceding_tokens[-3:-2] == ["globalThis"]
    return name if preceding_tokens[-1] == "tools" and is_global else None

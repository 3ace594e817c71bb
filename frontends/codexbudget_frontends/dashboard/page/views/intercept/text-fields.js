// Finds and replaces the text fields in a request body of any supported API.

const CONVERSATION_KEYS = ["system", "instructions", "messages", "input"];
const TEXT_KEYS = new Set([...CONVERSATION_KEYS, "content", "text", "output"]);

/**
 * Parse `json` with each number's source text preserved, as a double could round it. Return null if `json` is
 * invalid.
 */
export function parseJsonLosslessly(json) {
  try {
    return JSON.parse(json, (_key, value, context) =>
      typeof value === "number" && context ? JSON.rawJSON(context.source) : value,
    );
  } catch {
    return null;
  }
}

/** Return each text field of `body` as `{path, author, text}`, in conversation order. */
export const findTextFields = (body) =>
  CONVERSATION_KEYS.flatMap((key) => collectTextFields(body[key], [key], key));

function collectTextFields(value, path, author) {
  if (typeof value === "string") return TEXT_KEYS.has(path.at(-1)) ? [{ path, author, text: value }] : [];
  if (!value || typeof value !== "object") return [];
  const isToolResult = /_(result|output)$/.test(value.type);
  const childAuthor = isToolResult ? "tool result" : String(value.role ?? author);
  return Object.entries(value).flatMap(([key, member]) =>
    collectTextFields(member, [...path, key], childAuthor),
  );
}

/** Set the field at `path` to `text`, mutating `body`, and return `body` as JSON. */
export function setTextField(body, path, text) {
  path.slice(0, -1).reduce((parent, key) => parent[key], body)[path.at(-1)] = text;
  return JSON.stringify(body, null, 2);
}

/** Convert the line endings of `text` to LF, as a `textarea` does. */
export const normalizeLineEndings = (text) => text.replace(/\r\n?/g, "\n");

/** Convert `editedText` to CRLF line endings if `originalText` uses only those. */
export const restoreLineEndings = (originalText, editedText) =>
  originalText.includes("\r\n") && !/(?<!\r)\n/.test(originalText)
    ? editedText.replaceAll("\n", "\r\n")
    : editedText;

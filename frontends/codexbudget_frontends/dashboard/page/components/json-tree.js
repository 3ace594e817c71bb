// A collapsible JSON viewer.

import { useState } from "preact/hooks";
import { escapeControlCharacters, pluralize } from "../format.js";
import { html } from "../html.js";
import { CodeBlock } from "./text.js";

const INITIAL_ENTRY_LIMIT = 100;
const MAX_INLINE_TEXT_LENGTH = 90;
const TEXT_KEYS = ["text", "thinking", "content", "output", "delta", "partial_json"];
const PREVIEW_KEYS = ["role", "type", "name"];

/** Render the object or array `value` as a tree. A branch is rendered only while it is expanded. */
export function JsonTree({ value }) {
  const [limit, setLimit] = useState(INITIAL_ENTRY_LIMIT);
  const entries = Object.entries(value);
  return html`
    <div class="json">
      ${entries.slice(0, limit).map(
        ([name, member]) => html`
          <${JsonMember} key=${name} name=${name} value=${member} />
        `,
      )}
      ${
        entries.length > limit &&
        html`
          <button class="show-more" onClick=${() => setLimit(limit * 4)}>
            Show more (${entries.length - limit} remaining)
          </button>
        `
      }
    </div>
  `;
}

function JsonMember({ name, value }) {
  const [isOpen, setOpen] = useState(false);
  const label = html`
    <span class="json-name">${escapeControlCharacters(name)}</span>
  `;
  const isString = typeof value === "string";
  const isLeaf = isString
    ? value.length <= MAX_INLINE_TEXT_LENGTH && !value.includes("\n")
    : !value || !Object.keys(value).length;
  if (isLeaf) {
    return html`
      <div class="json-leaf">
        ${label}
        <span class="json-${typeof value}">${escapeControlCharacters(JSON.stringify(value))}</span>
      </div>
    `;
  }
  return html`
    <details onToggle=${(event) => setOpen(event.target.open)}>
      <summary>
        ${label}
        <span class="json-preview">${escapeControlCharacters(formatPreview(value))}</span>
      </summary>
      ${
        isOpen &&
        (isString
          ? html`
              <${CodeBlock} text=${value} initialLength=${20_000} />
            `
          : html`
              <${JsonTree} value=${value} />
            `)
      }
    </details>
  `;
}

/** Return the one-line summary of a collapsed `value`. */
function formatPreview(value) {
  if (typeof value === "string") return value.slice(0, 200);
  if (Array.isArray(value)) return pluralize(value.length, "item");
  const previewValues = PREVIEW_KEYS.map((key) => value[key]).filter(
    (previewValue) => typeof previewValue === "string",
  );
  return (
    [...previewValues, findFirstText(value)].filter(Boolean).join(" · ") ||
    `{ ${Object.keys(value).slice(0, 8).join(", ")} }`
  );
}

function findFirstText(value) {
  if (typeof value === "string") return value.slice(0, 200);
  const child = Array.isArray(value) ? value[0] : TEXT_KEYS.map((key) => value?.[key]).find(Boolean);
  return child && findFirstText(child);
}

/** Parse `text` as a JSON object or array. Return null for a scalar or for invalid JSON. */
export function parseJsonContainer(text) {
  try {
    const value = JSON.parse(text);
    return typeof value === "object" ? value : null;
  } catch {
    return null;
  }
}

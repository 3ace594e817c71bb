// Interactive controls. Most of them store their value in a route parameter.

import { useEffect, useRef, useState } from "preact/hooks";
import { postCommand } from "../api.js";
import { escapeControlCharacters } from "../format.js";
import { html } from "../html.js";
import { useShortcuts } from "../keyboard.js";
import { buildUpdatedHref, routeStore, updateRouteParams } from "../route.js";
import { toastStore } from "../store.js";
import { Icon } from "./icon.js";

const INPUT_DEBOUNCE_MS = 30;

/** The label of each supported agent, by name. */
export const AGENT_LABELS = { claude: "Claude", codex: "Codex", grok: "Grok" };

/** The labels of the `agent` filter, by value. */
export const AGENT_OPTIONS = { "": "All agents", ...AGENT_LABELS };
/** The labels of the `since` filter, by value. */
export const AGE_OPTIONS = { "": "Any time", "24h": "24 hours", "7d": "7 days", "30d": "30 days" };

/** Return the route parameter `name` if it is a key of `options`, and otherwise `defaultValue`. */
export const getSelectedOption = (name, options, defaultValue = Object.keys(options)[0]) =>
  Object.hasOwn(options, routeStore.value[name] ?? "") ? (routeStore.value[name] ?? "") : defaultValue;

/** Render a button for each of `options`, bound to the route parameter `name`. */
export const SegmentedControl = ({ name, label, options, defaultValue }) => html`
  <div class="segmented" role="group" aria-label=${label}>
    ${Object.entries(options).map(
      ([value, text]) => html`
        <button
          aria-pressed=${value === getSelectedOption(name, options, defaultValue)}
          onClick=${() => updateRouteParams({ [name]: value || null })}
        >
          ${text}
        </button>
      `,
    )}
  </div>
`;

/** Render a drop-down list of `options`, bound to the route parameter `name`. */
export const Select = ({ name, label, options, defaultValue }) => html`
  <select
    aria-label=${label}
    value=${getSelectedOption(name, options, defaultValue)}
    onChange=${(event) => updateRouteParams({ [name]: event.target.value || null })}
  >
    ${Object.entries(options).map(
      ([value, text]) => html`
        <option value=${value}>${text}</option>
      `,
    )}
  </select>
`;

/** Render a search input that calls `onChange` with its debounced value. */
export function SearchField({ id, label, value, onChange }) {
  const inputRef = useRef(null);
  const timerRef = useRef(null);
  useEffect(() => {
    if (document.activeElement !== inputRef.current) inputRef.current.value = value;
  }, [value]);
  useEffect(() => () => clearTimeout(timerRef.current), []);
  function handleInput() {
    clearTimeout(timerRef.current);
    timerRef.current = setTimeout(() => onChange(inputRef.current.value), INPUT_DEBOUNCE_MS);
  }
  function handleKeyDown(event) {
    if (!["Escape", "Enter", "ArrowDown"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    inputRef.current.blur();
  }
  return html`
    <label class="search-field">
      <${Icon} name="search" />
      <input
        ref=${inputRef}
        id=${id}
        type="search"
        autocomplete="off"
        aria-label=${label}
        placeholder=${label}
        onInput=${handleInput}
        onKeyDown=${handleKeyDown}
      />
    </label>
  `;
}

/** Render a tab for each of `options`, bound to the route parameter `name` and to the digit keys. */
export function Tabs({ name, options }) {
  const values = Object.keys(options);
  useShortcuts(
    Object.fromEntries(values.map((value, index) => [index + 1, () => updateRouteParams({ [name]: value })])),
  );
  return html`
    <nav class="tabs" aria-label="Views">
      ${values.map(
        (value) => html`
          <a
            href=${buildUpdatedHref({ [name]: value })}
            aria-current=${value === getSelectedOption(name, options) ? "true" : null}
          >
            ${options[value]}
          </a>
        `,
      )}
    </nav>
  `;
}

/** Copy `text` to the clipboard, and show a toast that refers to it as `description`. */
export async function copyToClipboard(text, description) {
  try {
    await navigator.clipboard.writeText(text);
    toastStore.set({ text: `Copied ${description}.` });
  } catch {
    toastStore.set({ text: "The browser did not allow copying. Select the text instead.", isError: true });
  }
}

/** Render the shell command `text` with a copy button. */
export const CopyableCommand = ({ text, description = "the command" }) => html`
  <div class="command">
    <code>${escapeControlCharacters(text)}</code>
    <button
      class="icon-button"
      aria-label="Copy ${description}"
      title="Copy"
      onClick=${() => copyToClipboard(text, description)}
    >
      <${Icon} name="copy" />
    </button>
  </div>
`;

/**
 * Render a button that stars or unstars the project, session or turn `name`.
 *
 * It binds the `s` key, which is unambiguous because only the innermost selection renders this button.
 */
export function StarButton({ kind, name, isStarred }) {
  const [optimisticValue, setOptimisticValue] = useState(null);
  useEffect(() => setOptimisticValue(null), [name, isStarred]);
  const isPressed = optimisticValue ?? isStarred;
  async function toggleStar() {
    setOptimisticValue(!isPressed);
    if (!(await postCommand("stars", { kind, name, on: !isPressed }))) setOptimisticValue(null);
  }
  useShortcuts({ s: toggleStar });
  return html`
    <button
      class="icon-button star"
      aria-pressed=${isPressed}
      aria-label="Star this ${kind}"
      title="Starred items are never pruned (s)"
      onClick=${toggleStar}
    >
      <${Icon} name="star" />
    </button>
  `;
}

/** Render a star icon if `isStarred` is true. */
export const StarIndicator = ({ isStarred }) =>
  isStarred &&
  html`
    <span class="star-mark" role="img" aria-label="Starred"><${Icon} name="star" /></span>
  `;

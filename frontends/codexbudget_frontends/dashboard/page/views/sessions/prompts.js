// The versions of a session's system prompt, and the diffs between them.

import { useState } from "preact/hooks";
import { useApi } from "../../api.js";
import { getSelectedOption, SegmentedControl } from "../../components/controls.js";
import { Callout, QueryResult, UnavailableMessage } from "../../components/feedback.js";
import { Chip } from "../../components/indicators.js";
import { Section } from "../../components/layout.js";
import { CodeBlock } from "../../components/text.js";
import { capitalize, escapeControlCharacters, formatBytes, formatDateTime, pluralize } from "../../format.js";
import { html } from "../../html.js";
import { routeStore, updateRouteParams } from "../../route.js";

const MODE_OPTIONS = { text: "Text", diff: "Diff" };
const DIFF_LINE_CLASSES = { "+": "added", "-": "removed", "@": "skipped" };
const NO_PROMPT_MESSAGE =
  "No system prompt was recorded; most transcripts omit it. Launch through `ccxray` to record it.";
const INITIAL_LINE_LIMIT = 500;

/** Render the system prompt versions of `session`. The one that `currentTurn` used is selected by default. */
export const SystemPrompts = ({ session, version, currentTurn }) => html`
  <${QueryResult} result=${useApi("prompts", { session }, { version })}>
    ${(versions) =>
      versions.length
        ? html`
            <${PromptVersions} versions=${versions} currentTurn=${currentTurn} />
          `
        : html`
            <${UnavailableMessage} text=${NO_PROMPT_MESSAGE} />
          `}
  <//>
`;

function PromptVersions({ versions, currentTurn }) {
  const isCurrent = ({ system_hash, role }) =>
    system_hash === currentTurn?.system_hash && (role ?? "main") === (currentTurn.brief.role ?? "main");
  const requestedIndex = versions.findIndex(({ first_turn_id }) => first_turn_id === routeStore.value.prompt);
  const selectedIndex = [requestedIndex, versions.findIndex(isCurrent), 0].find((index) => index >= 0);
  const selectedVersion = versions[selectedIndex];
  const previousVersion = versions
    .slice(0, selectedIndex)
    .findLast(({ role }) => role === selectedVersion.role);
  const isDiff = previousVersion && getSelectedOption("mode", MODE_OPTIONS) === "diff";
  return html`
    <${Section} title="Versions">
      <div class="versions">
        ${versions.map(
          (promptVersion, index) => html`
            <button
              aria-pressed=${index === selectedIndex}
              onClick=${() => updateRouteParams({ prompt: promptVersion.first_turn_id })}
            >
              <b>Version ${index + 1}</b>
              <span class="dim grow">
                ${[
                  capitalize(promptVersion.role ?? "main"),
                  pluralize(promptVersion.turns, "turn"),
                  formatBytes(promptVersion.size_bytes),
                  formatDateTime(promptVersion.first_at),
                ].join(" · ")}
              </span>
              ${
                isCurrent(promptVersion) &&
                html`
                  <${Chip} tone="ready">this turn<//>
                `
              }
            </button>
          `,
        )}
      </div>
    <//>
    <${Section}
      title="Version ${selectedIndex + 1}"
      subtitle=${isDiff && `Against version ${versions.indexOf(previousVersion) + 1}`}
      controls=${
        previousVersion &&
        html`
          <${SegmentedControl} name="mode" label="Show" options=${MODE_OPTIONS} />
        `
      }
    >
      ${
        isDiff
          ? html`
              <${PromptDiff} oldHash=${previousVersion.system_hash} newHash=${selectedVersion.system_hash} />
            `
          : html`
              <${PromptText} hash=${selectedVersion.system_hash} />
            `
      }
    <//>
  `;
}

const PromptUnavailable = () => html`
  <${Callout}>The prompt's text was not recorded, or has been pruned.<//>
`;

const PromptText = ({ hash }) => html`
  <${QueryResult} result=${useApi("prompt", { hash }, { isImmutable: true })}>
    ${(text) =>
      text == null
        ? html`
            <${PromptUnavailable} />
          `
        : html`
            <${CodeBlock} text=${text} initialLength=${40_000} />
          `}
  <//>
`;

/** Render the line diff from the system prompt `oldHash` to the system prompt `newHash`. */
export function PromptDiff({ oldHash, newHash }) {
  const [limit, setLimit] = useState(INITIAL_LINE_LIMIT);
  return html`
    <${QueryResult} result=${useApi("prompt-diff", { old: oldHash, new: newHash }, { isImmutable: true })}>
      ${(lines) =>
        lines == null
          ? html`
              <${PromptUnavailable} />
            `
          : html`
              <div class="code diff">
                ${lines.slice(0, limit).map(
                  ({ op, text }) => html`
                    <div class=${DIFF_LINE_CLASSES[op]} data-sign=${op === "@" ? "" : op}>
                      ${escapeControlCharacters(text)}
                    </div>
                  `,
                )}
              </div>
              ${
                lines.length > limit &&
                html`
                  <button class="show-more" onClick=${() => setLimit(limit * 4)}>Show more lines</button>
                `
              }
            `}
    <//>
  `;
}

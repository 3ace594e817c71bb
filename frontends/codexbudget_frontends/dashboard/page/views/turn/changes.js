// The differences between a request and the previous one, and the request's tool schemas.

import { Callout } from "../../components/feedback.js";
import { Section, Table } from "../../components/layout.js";
import { capitalize, escapeControlCharacters, formatBytes, formatCompact, pluralize } from "../../format.js";
import { html } from "../../html.js";
import { buildUpdatedHref } from "../../route.js";
import { PromptDiff } from "../sessions/prompts.js";
import { CACHE_MISS_LABELS } from "../tokens.js";

/** Render what changed since the previous request, and whether that caused a prompt cache miss. */
export function RequestChanges({ detail: { change: requestDiff, system_hash } }) {
  if (!requestDiff)
    return html`
      <${Callout}>This is the first request of its conversation.<//>
    `;
  const previousSystemHash = requestDiff.previous_system_hash;
  return html`
    <${CacheStatus} requestDiff=${requestDiff} />
    <${Section}
      title="Since the previous request"
      controls=${html`
        <a href=${buildUpdatedHref({ turn: requestDiff.previous_id })}>Show that turn</a>
      `}
    >
      ${
        requestDiff.what.length
          ? html`
              <ul class="bullets">
                ${requestDiff.what.map(
                  (description) => html`
                    <li>${capitalize(escapeControlCharacters(description))}</li>
                  `,
                )}
              </ul>
            `
          : html`
              <p class="dim">No change was recorded.</p>
            `
      }
    <//>
    ${
      previousSystemHash &&
      system_hash &&
      previousSystemHash !== system_hash &&
      html`
        <${Section} title="System prompt">
          <${PromptDiff} oldHash=${previousSystemHash} newHash=${system_hash} />
        <//>
      `
    }
  `;
}

function CacheStatus({ requestDiff: { broke_cache, missed_tokens, cause } }) {
  if (broke_cache == null)
    return html`
      <${Callout}>It is unknown whether the prompt cache was reused.<//>
    `;
  if (!broke_cache)
    return html`
      <${Callout} tone="green"><b>The prompt cache was reused.</b><//>
    `;
  const causeText = (CACHE_MISS_LABELS[cause] ?? CACHE_MISS_LABELS.other).toLowerCase();
  return html`
    <${Callout} tone="yellow">
      <b>The prompt cache was missed.</b>
      ${` About ${formatCompact(missed_tokens)} tokens were billed again as uncached, ${causeText}.`}
    <//>
  `;
}

/** Render a table of the schemas in `tools`, largest first. */
export const ToolSchemas = ({ tools }) =>
  tools.length > 0 &&
  html`
    <${Section} title="Available tools" subtitle=${pluralize(tools.length, "schema")}>
      <${Table}
        headings=${["Tool", "MCP server", "Size"]}
        rows=${tools
          .toSorted((a, b) => b.size_bytes - a.size_bytes)
          .map((tool) => [
            escapeControlCharacters(tool.name),
            escapeControlCharacters(tool.server),
            tool.is_deferred ? "deferred" : formatBytes(tool.size_bytes),
          ])}
      />
    <//>
  `;

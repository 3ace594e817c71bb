// The timeline of a turn: its prompt, thinking, text, and tool calls with their results.

import { Callout, UnavailableMessage } from "../../components/feedback.js";
import { Icon } from "../../components/icon.js";
import { Chip } from "../../components/indicators.js";
import { parseJsonContainer } from "../../components/json-tree.js";
import { CodeBlock, MarkdownText } from "../../components/text.js";
import { escapeControlCharacters, formatBytes } from "../../format.js";
import { html } from "../../html.js";
import { TurnStats } from "./usage.js";

const ENTRY_LABELS = { prompt: "Prompt", thinking: "Thinking", text: "Reply" };

/** Render the statistics and the timeline entries of the turn `detail`. */
export function TurnTimeline({ detail }) {
  const { timeline, missing: missingReasons, brief: turnSummary } = detail;
  const getResultSize = (entry) =>
    turnSummary.calls.find(({ call_id }) => call_id === entry.call_id)?.size_bytes;
  return html`
    <${TurnStats} detail=${detail} />
    ${
      missingReasons.timeline &&
      html`
        <${UnavailableMessage} text=${missingReasons.timeline} />
      `
    }
    ${
      !missingReasons.timeline &&
      missingReasons.results &&
      html`
        <${UnavailableMessage} text=${missingReasons.results} />
      `
    }
    ${
      !missingReasons.timeline &&
      !timeline.length &&
      html`
        <${Callout}>The response had no text and made no call.<//>
      `
    }
    <ol class="timeline">
      ${timeline.map(
        (entry) => html`
          <li class="entry" data-kind=${entry.kind} data-failed=${entry.failures > 0}>
            <span class="marker"><${Icon} name=${entry.kind} /></span>
            ${
              entry.kind === "tool_call"
                ? html`
                    <${ToolCallEntry} entry=${entry} resultBytes=${getResultSize(entry)} />
                  `
                : html`
                    <${TextEntry} entry=${entry} />
                  `
            }
            ${
              entry.is_clipped &&
              html`
                <p class="footnote">This entry is truncated.</p>
              `
            }
          </li>
        `,
      )}
    </ol>
  `;
}

function TextEntry({ entry: { kind, text } }) {
  const content = text
    ? html`
        <${MarkdownText} text=${text} initialLength=${kind === "text" ? 6_000 : 1_200} />
      `
    : html`
        <p class="dim">The text of this entry was not sent.</p>
      `;
  return html`
    <h3>${ENTRY_LABELS[kind]}</h3>
    ${content}
  `;
}

function CallOutcome({ failures }) {
  if (failures == null)
    return html`
      <${Chip}>outcome unknown<//>
    `;
  return failures
    ? html`
        <${Chip} tone="red">failed<//>
      `
    : html`
        <${Chip} tone="green">ok<//>
      `;
}

const ToolCallEntry = ({ entry, resultBytes }) => html`
  <h3>
    ${escapeControlCharacters(entry.name)}
    <${CallOutcome} failures=${entry.failures} />
  </h3>
  <div class="call">
    ${
      entry.text &&
      html`
        <${CallArguments} text=${entry.text} />
      `
    }
    ${
      entry.result != null &&
      html`
        <div class="result">
          <span class="label">Result${resultBytes != null && `, ${formatBytes(resultBytes)}`}</span>
          <${CodeBlock} text=${entry.result || "(empty)"} initialLength=${900} />
        </div>
      `
    }
  </div>
`;

function CallArguments({ text }) {
  const fields = Object.entries(parseJsonContainer(text) ?? {});
  if (!fields.length)
    return html`
      <div><${CodeBlock} text=${text} /></div>
    `;
  return fields.map(
    ([name, value]) => html`
      <div>
        <span class="label">${escapeControlCharacters(name)}</span>
        <${CodeBlock} text=${typeof value === "string" ? value : JSON.stringify(value, null, 2)} />
      </div>
    `,
  );
}

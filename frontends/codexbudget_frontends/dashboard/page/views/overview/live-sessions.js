// The overview's list of live sessions.

import { useState } from "preact/hooks";
import { useApi } from "../../api.js";
import { QueryResult } from "../../components/feedback.js";
import { Icon } from "../../components/icon.js";
import {
  AgentLabel,
  ContextSparkline,
  CostLabel,
  HealthIcon,
  RelativeTime,
} from "../../components/indicators.js";
import { Section } from "../../components/layout.js";
import { MessageText } from "../../components/text.js";
import { escapeControlCharacters, formatProjectName, formatSessionTitle } from "../../format.js";
import { html } from "../../html.js";
import { buildTurnHref } from "../../route.js";

const INITIAL_ROW_LIMIT = 6;
const ATTENTION_LABELS = { red: "Urgent", yellow: "Worth a look", ready: "Ready", green: "Fine" };

/** Render the live sessions, most urgent first. If there are none, render `latestSessionsResult`. */
export function LiveSessions({ latestSessionsResult }) {
  const liveSessionsResult = useApi("live", {}, { pollIntervalSeconds: 10 });
  const [isExpanded, setExpanded] = useState(false);
  if (liveSessionsResult.data?.length === 0) {
    return html`
      <${Section} title="Latest sessions" subtitle="No session is live">
        <${QueryResult} result=${latestSessionsResult}>
          ${({ items }) => html`
            <${SessionList} sessions=${items.map((summary) => ({ summary }))} />
          `}
        <//>
      <//>
    `;
  }
  return html`
    <${Section} title="Live sessions" subtitle="Most urgent first">
      <${QueryResult} result=${liveSessionsResult}>
        ${(sessions) => html`
          <${SessionList} sessions=${isExpanded ? sessions : sessions.slice(0, INITIAL_ROW_LIMIT)} />
          ${
            !isExpanded &&
            sessions.length > INITIAL_ROW_LIMIT &&
            html`
              <button class="show-more" onClick=${() => setExpanded(true)}>
                Show all ${sessions.length}
              </button>
            `
          }
        `}
      <//>
    <//>
  `;
}

const SessionList = ({ sessions }) => html`
  <ul class="session-list">
    ${sessions.map(
      ({ summary, attention }) => html`
        <li key=${summary.id}>
          <a href=${buildTurnHref(summary.id, attention?.turn_id)}>
            <span
              class="status-dot tone-${attention?.level ?? "neutral"}"
              role="img"
              aria-label=${ATTENTION_LABELS[attention?.level] ?? "Idle"}
            />
            <span class="title">${formatSessionTitle(summary)}</span>
            <${ContextSparkline} summary=${summary} />
            <${HealthIcon} health=${summary.weather} />
            <${CostLabel} cost=${summary.totals.cost} />
            <span class="metadata">
              <${AgentLabel} name=${summary.agent} />
              <span>${escapeControlCharacters(formatProjectName(summary.project))}</span>
              <span>${escapeControlCharacters(summary.model)}</span>
              <${RelativeTime} timestamp=${summary.last_at} />
            </span>
            ${
              attention &&
              attention.level !== "green" &&
              html`
                <${AttentionMessage} attention=${attention} />
              `
            }
          </a>
        </li>
      `,
    )}
  </ul>
`;

const AttentionMessage = ({ attention }) => html`
  <span class="attention-message">
    <b class="tone-${attention.level}">${escapeControlCharacters(attention.reason)}</b>
    <${Icon} name="chevron" />
    <${MessageText} text=${attention.next_step} />
  </span>
`;

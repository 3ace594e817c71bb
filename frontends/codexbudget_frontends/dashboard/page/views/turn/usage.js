// The breakdown of a turn's tokens, cost and time.

import { useApi } from "../../api.js";
import { Callout, UnavailableMessage } from "../../components/feedback.js";
import {
  ColorSwatch,
  describeContextUsage,
  describeCostConfidence,
  Legend,
  Meter,
  Stat,
} from "../../components/indicators.js";
import { DescriptionList, Section, Table } from "../../components/layout.js";
import {
  escapeControlCharacters,
  formatBytes,
  formatCompact,
  formatInteger,
  formatPreciseCost,
  formatPreciseDuration,
} from "../../format.js";
import { html } from "../../html.js";

const TOKEN_TYPES = [
  { id: "cache_read", name: "Cache read", color: "series-2" },
  { id: "cache_write", name: "Cache write", color: "series-3" },
  { id: "input", name: "Uncached input", color: "series-1" },
  { id: "output", name: "Output", color: "series-7" },
];

function describeOutputTokens({ reasoning_tokens, output_tokens }) {
  if (reasoning_tokens) return `${formatCompact(reasoning_tokens)} reasoning`;
  return output_tokens == null ? "Not reported" : "tokens";
}

const describeFirstToken = ({ first_token_seconds }) =>
  first_token_seconds == null ? "" : `First token ${formatPreciseDuration(first_token_seconds)}`;

/** Render the cost, context, output and duration statistics of the turn `detail`. */
export const TurnStats = ({ detail: { brief: turnSummary, context } }) => html`
  <dl class="stats compact">
    <${Stat} label="Cost" value=${formatPreciseCost(turnSummary.cost)}>
      ${describeCostConfidence(turnSummary.cost)}
    <//>
    <${Stat} label="Context" value=${context.text}>
      <span title=${describeContextUsage(context)}>
        ${context.used_tokens == null ? "Not reported" : `${formatCompact(context.used_tokens)} tokens`}
      </span>
    <//>
    <${Stat} label="Output" value=${formatCompact(turnSummary.output_tokens)}>
      ${describeOutputTokens(turnSummary)}
    <//>
    <${Stat} label="Time" value=${formatPreciseDuration(turnSummary.duration_seconds)}>
      ${describeFirstToken(turnSummary)}
    <//>
  </dl>
`;

/** Render the tokens and cost by token type, and the timing, of the turn `detail`. */
export function TurnUsage({ detail }) {
  const { brief: turnSummary, missing: missingReasons, context } = detail;
  return html`
    <${TurnStats} detail=${detail} />
    <${Section} title="Tokens and cost">
      ${
        turnSummary.input_tokens == null
          ? html`
              <${Callout}>The provider reported no usage for this turn.<//>
            `
          : html`
              <${UsageBreakdown} detail=${detail} />
            `
      }
    <//>
    <${Section} title="Time">
      ${
        missingReasons.timing
          ? html`
              <${UnavailableMessage} text=${missingReasons.timing} />
            `
          : html`
              <${TimingBreakdown} turnSummary=${turnSummary} hasRawResponse=${!missingReasons.raw} />
            `
      }
    <//>
    <${Section} title="About">
      <${DescriptionList}
        entries=${[
          ["Context", describeContextUsage(context)],
          ["Provider", escapeControlCharacters(turnSummary.provider)],
          ["Stop reason", escapeControlCharacters(turnSummary.stop_reason)],
          ["Turn id", escapeControlCharacters(turnSummary.id)],
        ]}
      />
    <//>
  `;
}

function UsageBreakdown({ detail: { brief: turnSummary, costs } }) {
  const getTokenCount = (id) => turnSummary[`${id}_tokens`];
  const renderBar = (label, getValue) => {
    const segments = TOKEN_TYPES.map(({ id, color }) => ({ value: getValue(id) ?? 0, color }));
    const total = segments.reduce((sum, { value }) => sum + value, 0);
    return html`
      <span class="dim">${label}</span>
      <${Meter} label="${label} by kind" segments=${segments} total=${total} />
    `;
  };
  return html`
    <div class="usage-breakdown">
      ${renderBar("Tokens", getTokenCount)}${costs && renderBar("Cost", (id) => costs[id].usd)}
    </div>
    <${Table}
      headings=${["Kind", "Tokens", "Cost"]}
      rows=${TOKEN_TYPES.map(({ id, name, color }) => [
        html`
          <${ColorSwatch} color=${color} />
          ${name}
        `,
        formatInteger(getTokenCount(id)),
        formatPreciseCost(costs?.[id]),
      ])}
    />
  `;
}

function TimingBreakdown({
  turnSummary: { id, first_token_seconds: firstTokenSeconds, duration_seconds: durationSeconds },
  hasRawResponse,
}) {
  const samples =
    useApi(hasRawResponse ? "response" : null, { turn: id }, { isImmutable: true }).data?.timeline ?? [];
  if (firstTokenSeconds == null || durationSeconds == null)
    return html`
      <p class="dim">
        The turn took ${formatPreciseDuration(durationSeconds)}. No streamed token was recorded.
      </p>
    `;
  const segments = [
    { name: "Until the first token", value: firstTokenSeconds, color: "series-other" },
    { name: "Streaming", value: durationSeconds - firstTokenSeconds, color: "series-1" },
  ];
  return html`
    ${
      samples.length > 1 &&
      html`
        <${StreamProgressChart} samples=${samples} durationSeconds=${durationSeconds} />
      `
    }
    <${Meter} label="Waiting, then streaming" segments=${segments} total=${durationSeconds} />
    <${Legend}
      items=${segments.map((segment) => ({ ...segment, valueText: formatPreciseDuration(segment.value) }))}
    />
  `;
}

/** Render the bytes received over time. Each of `samples` is `[seconds, receivedBytes]`. */
function StreamProgressChart({ samples, durationSeconds }) {
  const [lastSampleSeconds, totalBytes] = samples.at(-1);
  const axisSeconds = Math.max(durationSeconds, lastSampleSeconds);
  const stepPath = samples
    .map(
      ([seconds, receivedBytes]) =>
        `H${(100 * seconds) / axisSeconds}V${100 - (98 * receivedBytes) / totalBytes}`,
    )
    .join("");
  return html`
    <figure class="stream-progress">
      <figcaption class="dim">How the response's ${formatBytes(totalBytes)} arrived</figcaption>
      <svg viewBox="0 0 100 100" preserveAspectRatio="none" aria-hidden="true">
        <path class="area" d="M0 100${stepPath}H100V100z" />
        <path class="outline" d="M0 100${stepPath}H100" />
      </svg>
    </figure>
  `;
}

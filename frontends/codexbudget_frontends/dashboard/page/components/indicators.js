// Small components that each display one value, and the formatters of their captions.

import {
  capitalize,
  escapeControlCharacters,
  formatCompact,
  formatCountdown,
  formatDateTime,
  formatPercent,
  formatRelativeTime,
  formatTokenTotal,
  pluralize,
  UNKNOWN_TEXT,
} from "../format.js";
import { html } from "../html.js";
import { clockStore } from "../store.js";
import { Icon } from "./icon.js";

const WINDOW_SOURCE_LABELS = {
  declared: "declared by the agent",
  observed: "known for this model",
  default: "assumed",
  imported: "taken from local settings",
  contradicted: "exceeded, so the window size is wrong",
};

/** Render a statistic as `label`, `value` and a caption (`children`). */
export const Stat = ({ label, value, tone, children }) => html`
  <div class="stat">
    <dt>${label}</dt>
    <dd class="stat-value ${tone ? `tone-${tone}` : ""}">${value}</dd>
    <dd class="stat-caption">${children}</dd>
  </div>
`;

/** Render a short status label in the color of `tone`. */
export const Chip = ({ tone = "neutral", title, children }) => html`
  <span class="chip tone-${tone}" title=${title}>${children}</span>
`;

/** Render the agent's `name` with its color marker. */
export const AgentLabel = ({ name }) => html`
  <span class="agent" data-agent=${name}>${capitalize(escapeControlCharacters(name ?? "other"))}</span>
`;

/** Render the time since `timestamp`, in Unix seconds, updated every second. */
export const RelativeTime = ({ timestamp }) => html`
  <time title=${formatDateTime(timestamp)}>${formatRelativeTime(timestamp, clockStore.useValue())}</time>
`;

/** Describe whether `cost` is exact, an estimate, a lower bound or unknown. */
export function describeCostConfidence(cost) {
  if (cost.usd == null) return cost.unpriced_turns ? "No known price or usage" : "Nothing spent";
  const caveats = [
    cost.is_estimate && `Assumed rate for ${pluralize(cost.estimated_turns, "turn")}`,
    cost.is_lower_bound && `${pluralize(cost.unpriced_turns, "turn")} unpriced, so this is a lower bound`,
  ];
  return caveats.filter(Boolean).join(". ") || "At API prices";
}

/** Render `cost.text`, with its confidence as the tooltip. */
export const CostLabel = ({ cost }) => html`
  <span class="cost" title=${describeCostConfidence(cost)}>${cost.text}</span>
`;

/** Describe the used tokens, the size of the context window and the source of that size. */
export function describeContextUsage({ used_tokens, window }) {
  if (used_tokens == null) return "The context size was not reported";
  if (!window) return `${formatCompact(used_tokens)} tokens; the window is unknown`;
  const sourceLabel = WINDOW_SOURCE_LABELS[window.source];
  return `${formatCompact(used_tokens)} of ${formatCompact(window.size_tokens)}, ${sourceLabel}`;
}

/**
 * Render the last `sampleCount` context utilization samples of a session, with the newest on the right.
 *
 * An unknown sample is a gap, not a zero.
 */
export function ContextSparkline({ summary, sampleCount = 24 }) {
  const samples = summary.trend.slice(-sampleCount);
  const barPaths = samples.map((value, index) => {
    const x = sampleCount - samples.length + index;
    return value == null ? "" : `M${x} 100v-${Math.max(8, Math.min(value, 100))}h.72V100z`;
  });
  return html`
    <span class="sparkline tone-${summary.band}" title="Context: ${describeContextUsage(summary.context)}">
      <svg viewBox="0 0 ${sampleCount} 100" preserveAspectRatio="none" aria-hidden="true">
        <path d=${barPaths.join("")} />
      </svg>
      ${summary.context.text}
      <span class="sparkline-label">context</span>
    </span>
  `;
}

const HEALTH_TONES = { sunny: "green", fair: "green", cloudy: "yellow", rainy: "red", stormy: "red" };

/** Render the icon of a session's `health` (the API's `weather`), with its signals as the tooltip. */
export function HealthIcon({ health }) {
  const description = [capitalize(health.level), ...health.signals.map((signal) => signal.evidence)].join(
    "; ",
  );
  return html`
    <span
      class="weather tone-${HEALTH_TONES[health.level]}"
      role="img"
      aria-label=${description}
      title=${description}
    >
      <${Icon} name=${health.level} />
    </span>
  `;
}

/** Render a countdown to `expiresAt`. With `isCompact`, an unknown or past expiry renders nothing. */
export function CacheExpiry({ expiresAt, isCompact }) {
  const remainingSeconds = expiresAt - clockStore.useValue();
  if (isCompact)
    return (
      remainingSeconds > 0 &&
      html`
        <span title="Until the cache expires">${` · ${formatCountdown(remainingSeconds)}`}</span>
      `
    );
  if (expiresAt == null) return "Expiry unknown";
  return remainingSeconds > 0 ? `Expires in ${formatCountdown(remainingSeconds)}` : "Expired";
}

/** Render `segments`, each `{value, color}`, as a stacked bar whose full width represents `total`. */
export const Meter = ({ segments, total, label }) => html`
  <div class="meter" role="img" aria-label=${label}>
    ${segments.map(
      ({ value, color }) =>
        value > 0 &&
        html`
          <i style=${{ width: `${(100 * value) / (total || value)}%`, background: `var(--${color})` }} />
        `,
    )}
  </div>
`;

/** Render a square in the color of the CSS variable `color`. */
export const ColorSwatch = ({ color }) => html`
  <i class="swatch" style=${{ background: `var(--${color})` }} />
`;

/** Render a chart legend. Each of `items` is `{name, color, valueText}`, and `valueText` is optional. */
export const Legend = ({ items }) => html`
  <ul class="legend">
    ${items.map(
      ({ name, color, valueText }) => html`
        <li>
          <${ColorSwatch} color=${color} />
          ${`${name} `}
          <span class="dim">${valueText}</span>
        </li>
      `,
    )}
  </ul>
`;

function describeTokenTotals(totals) {
  const isUnknown = formatTokenTotal(totals) === UNKNOWN_TEXT;
  const outputText = isUnknown ? "Not reported" : `${formatTokenTotal(totals, "output_tokens")} out`;
  return `${outputText}, in ${pluralize(totals.turns, "turn")}`;
}

/** Render the cost and token statistics of `totals`. */
export const TotalsStats = ({ totals }) => html`
  <${Stat} label="Cost" value=${totals.cost.text}>
    ${totals.subscription_turns ? "API-equivalent: on a subscription" : describeCostConfidence(totals.cost)}
  <//>
  <${Stat} label="Tokens" value=${formatTokenTotal(totals)}>${describeTokenTotals(totals)}<//>
`;

/** Format the cache hit rate of `totals` as a percentage. */
export const formatCacheHitRate = (totals) =>
  totals.cache_hit_rate == null ? UNKNOWN_TEXT : formatPercent(totals.cache_hit_rate);

// The overview's budget section.

import { useApi } from "../../api.js";
import { Callout, QueryResult } from "../../components/feedback.js";
import { Legend, Meter } from "../../components/indicators.js";
import { Section } from "../../components/layout.js";
import { MessageText } from "../../components/text.js";
import {
  escapeControlCharacters,
  formatCompact,
  formatDollars,
  formatDuration,
  pluralize,
} from "../../format.js";
import { html } from "../../html.js";
import { clockStore } from "../../store.js";

const RECONCILE_HINT = "Run `codex-api reconcile`.";
const NO_BUDGET_MESSAGE =
  "No budget is set. `codex-api setup` creates a spending limit that your agents cannot exceed.";
const BALANCE_STYLES = {
  settled: { name: "Used", color: "series-1" },
  baseline: { name: "Used elsewhere", color: "series-other" },
  reserved: { name: "Held", color: "series-2" },
  uncertain: { name: "Uncertain", color: "series-3" },
  carried: { name: "Uncertain, from yesterday", color: "series-4" },
};

/** Render the warnings of the `codex-api` budget and a gauge for each of its limits. */
export function BudgetSection() {
  const result = useApi("budget", {}, { pollIntervalSeconds: 3 });
  return html`
    <${Section}
      title="Budget"
      subtitle=${
        result.data &&
        html`
          <${ResetCountdown} resetsAt=${result.data.resets_at} />
        `
      }
    >
      <${QueryResult} result=${result}>
        ${(budget) =>
          budget
            ? html`
                <${BudgetWarnings} budget=${budget} />
                ${budget.limits.map(
                  (limit) => html`
                    <${LimitGauge} limit=${limit} />
                  `,
                )}
              `
            : html`
                <p class="dim">
                  <${MessageText} text=${NO_BUDGET_MESSAGE} />
                </p>
              `}
      <//>
    <//>
  `;
}

const ResetCountdown = ({ resetsAt }) =>
  `The day resets in ${formatDuration(resetsAt - clockStore.useValue())}`;

const BudgetWarnings = ({ budget: { overruns, uncertain_holds } }) => html`
  ${
    overruns > 0 &&
    html`
      <${Callout} tone="red"><${MessageText} text="An overrun has paused requests. ${RECONCILE_HINT}" /><//>
    `
  }
  ${
    uncertain_holds > 0 &&
    html`
      <${Callout} tone="yellow">
        <${MessageText} text="${pluralize(uncertain_holds, "uncertain hold")}. ${RECONCILE_HINT}" />
      <//>
    `
  }
`;

function LimitGauge({ limit }) {
  const isMoney = limit.unit === "micro_usd";
  const formatAmount = (value) => (isMoney ? formatDollars(value / 1e6) : formatCompact(value));
  const segments = Object.entries(BALANCE_STYLES)
    .map(([field, style]) => ({ ...style, value: limit[field], valueText: formatAmount(limit[field]) }))
    .filter(({ value }) => value > 0);
  const remainingText = `${formatAmount(limit.remaining)} left`;
  return html`
    <div class="gauge-group">
      <h3>
        ${isMoney ? `Dollars, ${limit.label}` : escapeControlCharacters(limit.id)}
        <span class="dim">${!isMoney && escapeControlCharacters(limit.label)}</span>
      </h3>
      <div class="gauge">
        <b class=${limit.is_low ? "tone-red" : ""}>${remainingText}</b>
        <span class="dim">of ${formatAmount(limit.allowance)}${!isMoney && ` ${limit.unit}`}</span>
        <span class="dim">${limit.per_hour > 0 && `${formatAmount(limit.per_hour)} an hour`}</span>
        <${Meter} label=${remainingText} total=${limit.allowance} segments=${segments} />
      </div>
      ${
        segments.length > 0 &&
        html`
          <${Legend} items=${segments} />
        `
      }
      ${
        limit.remaining > 0 &&
        limit.seconds_left != null &&
        html`
          <p class="tone-yellow">
            At this rate the limit is reached in ${formatDuration(limit.seconds_left)}.
          </p>
        `
      }
    </div>
  `;
}

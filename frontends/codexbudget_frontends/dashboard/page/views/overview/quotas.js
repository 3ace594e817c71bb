// The overview's section of subscription quotas.

import { useApi } from "../../api.js";
import { QueryResult } from "../../components/feedback.js";
import { AgentLabel, Meter, RelativeTime } from "../../components/indicators.js";
import { Section } from "../../components/layout.js";
import { escapeControlCharacters, formatDateTime, formatDuration } from "../../format.js";
import { html } from "../../html.js";
import { clockStore } from "../../store.js";

/** Render a gauge for each quota window, grouped by agent and account. */
export const QuotaSection = () => html`
  <${Section} title="Quotas">
    <${QueryResult} result=${useApi("quotas", {}, { pollIntervalSeconds: 30 })}>
      ${(quotas) =>
        quotas.length
          ? [...Map.groupBy(quotas, ({ agent, account }) => `${agent} ${account}`).values()].map(
              (accountQuotas) => html`
                <${AccountQuotas} quotas=${accountQuotas} />
              `,
            )
          : html`
              <p class="dim">
                No quota is recorded yet. A subscription's limits appear after its first turn through ccxray.
              </p>
            `}
    <//>
  <//>
`;

function AccountQuotas({ quotas }) {
  const { agent, account, plan } = quotas[0];
  return html`
    <div class="gauge-group">
      <h3>
        <${AgentLabel} name=${agent} />
        <span class="dim">
          ${escapeControlCharacters([account !== "default" && account, plan].filter(Boolean).join(" · "))}
        </span>
        <span class="dim align-end">
          ${"seen "}
          <${RelativeTime} timestamp=${Math.max(...quotas.map((quota) => quota.observed_at))} />
        </span>
      </h3>
      ${quotas.map(
        (quota) => html`
          <${QuotaGauge} quota=${quota} />
        `,
      )}
    </div>
  `;
}

function QuotaGauge({ quota }) {
  const now = clockStore.useValue();
  const usedPercent = quota.has_reset ? 0 : quota.used_percent;
  const usageText = quota.has_reset ? "?" : `${Math.round(usedPercent)}% used`;
  const resetText =
    quota.resets_at == null ? "reset time unknown" : `resets in ${formatDuration(quota.resets_at - now)}`;
  return html`
    <div class="gauge">
      <span>${quota.window_name} ${escapeControlCharacters(quota.limit)}</span>
      <span class="dim" title=${formatDateTime(quota.resets_at)}>
        ${quota.has_reset ? "has reset since" : resetText}
      </span>
      <b class=${quota.is_low ? "tone-red" : ""}>${usageText}</b>
      <${Meter}
        label=${usageText}
        total=${100}
        segments=${[{ value: usedPercent, color: quota.is_low ? "red" : "series-1" }]}
      />
    </div>
  `;
}

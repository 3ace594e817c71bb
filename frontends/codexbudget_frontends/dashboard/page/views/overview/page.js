// The overview: cost totals, live sessions, budget and quotas.

import { useApi } from "../../api.js";
import { AGENT_LABELS, CopyableCommand } from "../../components/controls.js";
import { formatCacheHitRate, Stat } from "../../components/indicators.js";
import { importStatusStore } from "../../connection.js";
import { formatTokenTotal, pluralize } from "../../format.js";
import { html } from "../../html.js";
import { useLinkNavigation } from "../../keyboard.js";
import { BudgetSection } from "./budget.js";
import { CostSection } from "./cost-chart.js";
import { LiveSessions } from "./live-sessions.js";
import { QuotaSection } from "./quotas.js";

const PERIOD_LABELS = { today: "Today", "7d": "Last 7 days", "30d": "Last 30 days" };

/** Render the overview, with onboarding instructions if the history has no sessions. */
export function OverviewView() {
  const latestSessionsResult = useApi("sessions", { limit: 5 });
  useLinkNavigation(".session-list a");
  return html`
    <div class="page">
      <div class="overview">
        <h1 class="visually-hidden">Overview</h1>
        ${
          latestSessionsResult.data?.items.length === 0
            ? html`
                <${Onboarding} />
              `
            : html`
                <dl class="period-stats">
                  ${Object.entries(PERIOD_LABELS).map(
                    ([since, label]) => html`
                      <${PeriodStat} since=${since} label=${label} />
                    `,
                  )}
                </dl>
                <div class="overview-main">
                  <${LiveSessions} latestSessionsResult=${latestSessionsResult} />
                  <${CostSection} />
                </div>
              `
        }
        <div class="overview-side">
          <${BudgetSection} />
          <${QuotaSection} />
        </div>
      </div>
    </div>
  `;
}

function PeriodStat({ since, label }) {
  const { data: totals } = useApi("totals", { since }, { pollIntervalSeconds: 60 });
  const caption = totals?.turns
    ? [
        pluralize(totals.turns, "turn"),
        `${formatTokenTotal(totals)} tokens`,
        `${formatCacheHitRate(totals)} cached`,
      ].join(" · ")
    : totals && "No turns";
  return html`
    <${Stat}
      label=${totals?.subscription_turns ? `${label}, at API prices` : label}
      value=${totals?.cost.text ?? "…"}
    >
      ${caption}
    <//>
  `;
}

/** Render the instructions for recording a first session. */
export const Onboarding = () => html`
  <section class="onboarding">
    <h2>
      ${importStatusStore.useValue().is_running ? "Reading your transcripts…" : "Nothing is recorded yet"}
    </h2>
    <p>Start an agent through ccxray, in any project. Its turns appear here as they finish.</p>
    ${Object.keys(AGENT_LABELS).map(
      (agent) => html`
        <${CopyableCommand} text="ccxray ${agent}" />
      `,
    )}
    <p>Sessions that you run without ccxray are read from the agents' own transcripts, with less detail.</p>
  </section>
`;

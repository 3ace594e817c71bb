// The detail pane of a session.

import { useApi } from "../../api.js";
import {
  CopyableCommand,
  copyToClipboard,
  getSelectedOption,
  StarButton,
  Tabs,
} from "../../components/controls.js";
import { Callout, QueryResult } from "../../components/feedback.js";
import {
  AgentLabel,
  CacheExpiry,
  Chip,
  describeContextUsage,
  formatCacheHitRate,
  HealthIcon,
  RelativeTime,
  Stat,
  TotalsStats,
} from "../../components/indicators.js";
import { DescriptionList, DetailPane, Section, Table } from "../../components/layout.js";
import { MessageText } from "../../components/text.js";
import {
  capitalize,
  escapeControlCharacters,
  formatDateTime,
  formatInteger,
  formatSessionTitle,
} from "../../format.js";
import { html } from "../../html.js";
import { useShortcuts } from "../../keyboard.js";
import { buildUpdatedHref } from "../../route.js";
import { InterceptToggle } from "../intercept/intercept-toggle.js";
import { CacheMisses, LargestToolResults, McpOverhead, TokenShares } from "../tokens.js";
import { ContextComposition } from "./context-composition.js";
import { LanesSection } from "./lanes.js";
import { SystemPrompts } from "./prompts.js";

const TABS = { summary: "Summary", tokens: "Tokens", lanes: "Lanes", prompts: "System prompts" };
const MAX_TOOL_COUNT = 15;

/** Render the session `props.summary`, with the tab that the `pane` route parameter selects. */
export function SessionDetail(props) {
  const { summary, version } = props;
  const tab = getSelectedOption("pane", TABS);
  useShortcuts({
    c: () => summary.resume_command && copyToClipboard(summary.resume_command, "the resume command"),
  });
  return html`
    <${DetailPane}
      label="Session"
      title=${formatSessionTitle(summary)}
      resetKey=${summary.id + tab}
      tabs=${html`
        <${Tabs} name="pane" options=${TABS} />
      `}
      actions=${
        summary.id &&
        html`
          <${InterceptToggle} session=${summary.id} />
          <${StarButton} kind="session" name=${summary.id} isStarred=${summary.is_starred} />
        `
      }
      metadata=${html`
        <${AgentLabel} name=${summary.agent} />
        <span>${escapeControlCharacters(summary.model)}</span>
        <${RelativeTime} timestamp=${summary.last_at} />
        ${
          summary.source === "import" &&
          html`
            <${Chip} title="Read from the agent's transcript">imported<//>
          `
        }
      `}
    >
      ${
        tab === "summary" &&
        html`
          <${SummaryTab} ...${props} />
        `
      }
      ${
        tab === "tokens" &&
        html`
          <${TokensTab} ...${props} />
        `
      }
      ${
        tab === "lanes" &&
        html`
          <${LanesSection} session=${summary.id} version=${version} />
        `
      }
      ${
        tab === "prompts" &&
        html`
          <${SystemPrompts} session=${summary.id} version=${version} />
        `
      }
    <//>
  `;
}

function SummaryTab({ summary, version, getTurnNumber }) {
  const { totals, context, weather: health, attention } = summary;
  return html`
    ${
      ["red", "yellow"].includes(attention.level) &&
      html`
        <${Callout} tone=${attention.level}>
          <b>${escapeControlCharacters(attention.reason)}</b>
          <${MessageText} text=" ${attention.next_step} " />
          ${
            attention.turn_id &&
            html`
              <a href=${buildUpdatedHref({ turn: attention.turn_id })}>Show the turn</a>
            `
          }
        <//>
      `
    }
    <dl class="stats">
      <${TotalsStats} totals=${totals} />
      <${Stat}
        label="Context"
        value=${context.text}
        tone=${["yellow", "red"].includes(summary.band) && summary.band}
      >
        ${describeContextUsage(context)}
      <//>
      <${Stat} label="Cache hits" value=${formatCacheHitRate(totals)}>
        <${CacheExpiry} expiresAt=${summary.cache_expires_at} />
      <//>
    </dl>
    ${
      summary.resume_command &&
      html`
        <${CopyableCommand} text=${summary.resume_command} description="the resume command" />
      `
    }
    <${ContextComposition} session=${summary.id} version=${version} getTurnNumber=${getTurnNumber} />
    <${Section} title="Weather">
      <div class="health-summary">
        <${HealthIcon} health=${health} />
        <div>
          <b>${capitalize(health.level)}</b>
          <p class="dim">
            ${capitalize(health.signals.map(({ evidence }) => evidence).join("; ") || "no warning signals")}.
          </p>
        </div>
      </div>
    <//>
    <${ToolUsage} session=${summary.id} version=${version} />
    <${Section} title="About">
      <${DescriptionList}
        entries=${[
          ["Project", escapeControlCharacters(summary.project)],
          ["Branch", escapeControlCharacters(summary.git_branch)],
          ["Account", summary.account !== "default" && escapeControlCharacters(summary.account)],
          ["Started", formatDateTime(summary.first_at)],
          ["Session id", escapeControlCharacters(summary.id)],
        ]}
      />
    <//>
  `;
}

function ToolUsage({ session, version }) {
  const tools = useApi(session ? "tools" : null, { session }, { version }).data ?? [];
  const rows = tools.slice(0, MAX_TOOL_COUNT).map((tool) => [
    escapeControlCharacters(tool.name),
    formatInteger(tool.calls) + (tool.is_lower_bound ? "+" : ""),
    html`
      <span class=${tool.failures ? "tone-red" : "dim"}>${formatInteger(tool.failures)}</span>
    `,
    html`
      <span class="dim">${formatInteger(tool.unknown)}</span>
    `,
  ]);
  const subtitle = tools.length > MAX_TOOL_COUNT && `The ${MAX_TOOL_COUNT} most used of ${tools.length}`;
  return (
    rows.length > 0 &&
    html`
      <${Section} title="Tools" subtitle=${subtitle}>
        <${Table} headings=${["Tool", "Calls", "Failed", "Unknown"]} rows=${rows} />
      <//>
    `
  );
}

function TokensTab({ summary: { id: session }, version, getTurnNumber }) {
  if (!session)
    return html`
      <${Callout}>These turns have no session id, so there is no shared context to break down.<//>
    `;
  return html`
    <${ContextComposition} session=${session} version=${version} getTurnNumber=${getTurnNumber} />
    <${QueryResult} result=${useApi("why", { session }, { version })}>
      ${(attribution) => html`
        <${LargestToolResults}
          toolResults=${attribution.largest_results}
          buildHref=${(turn) => buildUpdatedHref({ turn, tab: null })}
        />
        ${
          attribution.shares.length > 0 &&
          html`
            <${TokenShares} attribution=${attribution} />
          `
        }
        <${CacheMisses} attribution=${attribution} />
      `}
    <//>
    <${McpOverhead} result=${useApi("footprint", { session }, { version })} />
  `;
}

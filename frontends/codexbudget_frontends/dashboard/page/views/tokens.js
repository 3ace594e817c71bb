// The token attribution view. The Tokens tab of a session reuses its sections.

import { useApi } from "../api.js";
import { AGENT_OPTIONS, getSelectedOption, SegmentedControl, Select } from "../components/controls.js";
import { EmptyState, QueryResult } from "../components/feedback.js";
import { Chip, Meter } from "../components/indicators.js";
import { Section, Table } from "../components/layout.js";
import {
  escapeControlCharacters,
  formatCompact,
  formatInteger,
  formatPercent,
  summarizeArguments,
} from "../format.js";
import { html } from "../html.js";
import { buildViewHref } from "../route.js";

const PERIOD_OPTIONS = { "5h": "5 hours", "24h": "24 hours", "7d": "7 days", "30d": "30 days" };
const MAX_SHARE_COUNT = 12;
const ADVICE_SHARE_COUNT = 3;
const RECOMMENDATION_TONES = { keep: "green", "defer candidate": "yellow", "filter candidate": "yellow" };

/** The label and chart color of each token category. `namePrefix` precedes the name of a named share. */
export const TOKEN_CATEGORIES = {
  system_prompt: { name: "System prompt", color: "series-1" },
  opening: { name: "System prompt and tools", color: "series-1" },
  tool_schemas: { name: "Built-in tool schemas", color: "series-5" },
  mcp_server: { name: "MCP servers", namePrefix: "MCP server", color: "series-4" },
  tool_result: { name: "Tool results", namePrefix: "Results of", color: "series-3" },
  conversation: { name: "Prompts and replies", color: "series-2" },
  subagent: { name: "Subagents", color: "series-6" },
  side_call: { name: "Side calls", namePrefix: "Side calls:", color: "series-other" },
  output: { name: "Output, with reasoning", color: "series-7" },
  unsplit: { name: "Input that cannot be split", color: "series-other" },
};
/** The label of each cause of a prompt cache miss. */
export const CACHE_MISS_LABELS = {
  idle: "After the cache had expired",
  prompt_changed: "After the system prompt or tools changed",
  model_changed: "After a change of model",
  other: "For an unknown reason",
};

/** Render the token attribution for the period and agent that `route` selects. */
export function TokensView({ route: { agent } }) {
  const filters = { since: getSelectedOption("since", PERIOD_OPTIONS, "24h"), agent };
  const queryOptions = { version: null, pollIntervalSeconds: 60 };
  const mcpOverheadResult = useApi("footprint", filters, queryOptions);
  return html`
    <div class="page">
      <div class="page-content">
        <header class="page-header">
          <h1>What used my tokens</h1>
          <div class="controls">
            <${SegmentedControl} name="since" label="Period" options=${PERIOD_OPTIONS} defaultValue="24h" />
            <${Select} name="agent" label="Agent" options=${AGENT_OPTIONS} />
          </div>
        </header>
        <${QueryResult} result=${useApi("why", filters, queryOptions)}>
          ${(attribution) =>
            attribution.shares.length
              ? html`
                  <div class="two-columns">
                    <${TokenShares} attribution=${attribution} />
                    <div>
                      <${LargestToolResults} toolResults=${attribution.largest_results} />
                      <${CacheMisses} attribution=${attribution} />
                      <${McpOverhead} result=${mcpOverheadResult} />
                    </div>
                  </div>
                `
              : html`
                  <${EmptyState} title="No tokens were used in this period">Choose a longer period.<//>
                `}
        <//>
      </div>
    </div>
  `;
}

const describeOmittedShares = (shares) =>
  shares.length > MAX_SHARE_COUNT && `${shares.length - MAX_SHARE_COUNT} smaller sources are omitted. `;

/** Render the largest token shares of `attribution`, which is a response of `/api/why`. */
export const TokenShares = ({ attribution }) => html`
  <${Section} title="Tokens by source" subtitle="${formatCompact(attribution.total_tokens)} tokens">
    <ol class="token-shares">
      ${attribution.shares.slice(0, MAX_SHARE_COUNT).map((share, index) => {
        const category = TOKEN_CATEGORIES[share.kind];
        const hasAdvice =
          index < ADVICE_SHARE_COUNT &&
          attribution.shares.find((candidate) => candidate.kind === share.kind) === share;
        const percentText =
          share.tokens * 200 < attribution.total_tokens
            ? "<1%"
            : formatPercent(share.tokens / attribution.total_tokens);
        return html`
          <li>
            <span>
              ${share.name ? `${category.namePrefix} ${escapeControlCharacters(share.name)}` : category.name}
            </span>
            <span class="dim">${share.is_estimate && "~"}${formatCompact(share.tokens)}</span>
            <b>${percentText}</b>
            <${Meter}
              label=${percentText}
              total=${attribution.shares[0].tokens}
              segments=${[{ value: share.tokens, color: category.color }]}
            />
            ${
              hasAdvice &&
              html`
                <p class="dim">${share.saving}</p>
              `
            }
          </li>
        `;
      })}
    </ol>
    <p class="footnote">
      ${describeOmittedShares(attribution.shares)} ~ is estimated from sizes. Content counts once for each
      request that includes it.
    </p>
  <//>
`;

/** Render a table of `toolResults`, each linked to its turn through `buildHref`. */
export const LargestToolResults = ({
  toolResults,
  buildHref = (turn) => buildViewHref("sessions", { turn }),
}) =>
  toolResults.length > 0 &&
  html`
    <${Section} title="Heaviest tool results" subtitle="By size × times sent">
      <${Table}
        headings=${["Call", "Tokens", "Times sent"]}
        rows=${toolResults.map((toolResult) => [
          html`
            <a href=${buildHref(toolResult.turn_id)}>
              <b>${escapeControlCharacters(toolResult.tool)}</b>
              ${" "}
              <code>${summarizeArguments(toolResult.arguments)}</code>
            </a>
          `,
          `~${formatCompact(toolResult.size_tokens)}`,
          formatInteger(toolResult.requests),
        ])}
      />
    <//>
  `;

/** Render the cache miss tokens of `attribution` by cause, or nothing if there are none. */
export const CacheMisses = ({ attribution }) =>
  attribution.cache_miss_tokens > 0 &&
  html`
    <${Section} title="Cache misses" subtitle="Input that was billed again as uncached">
      <${Table}
        headings=${["Cause", "Tokens"]}
        rows=${Object.entries(attribution.cache_miss_causes).map(([cause, tokens]) => [
          CACHE_MISS_LABELS[cause] ?? cause,
          `~${formatCompact(tokens)}`,
        ])}
      />
    <//>
  `;

/** Render the schema size and usage of each MCP server. `result` is a query of `/api/footprint`. */
export const McpOverhead = ({ result }) => html`
  <${Section} title="Capability footprint" subtitle="What MCP servers add to each request">
    <${QueryResult} result=${result}>
      ${(servers) =>
        servers.length
          ? html`
              <${Table}
                headings=${["Server", "Tokens", "Tools used", "Used in", "Suggestion"]}
                rows=${servers.map((serverUsage) => [
                  escapeControlCharacters(serverUsage.server),
                  `~${formatCompact(serverUsage.schema_tokens)}`,
                  `${serverUsage.tools_used} of ${serverUsage.tools}`,
                  `${serverUsage.sessions_used} of ${serverUsage.sessions}`,

                  html`
                    <${Chip} tone=${RECOMMENDATION_TONES[serverUsage.verdict]}>${serverUsage.verdict}<//>
                  `,
                ])}
              />
              <p class="footnote">
                “Used in” counts sessions. Suggestions are experimental, and require five sessions. They do
                not measure task quality.
              </p>
            `
          : html`
              <p class="dim">
                No request included an MCP server's schemas. Agents often defer them until they are needed,
                and transcripts do not list them.
              </p>
            `}
    <//>
  <//>
`;

// The chart of a session's context composition.

import { useMemo } from "preact/hooks";
import { useApi } from "../../api.js";
import { StackedChart } from "../../components/chart.js";
import { QueryResult } from "../../components/feedback.js";
import { Legend } from "../../components/indicators.js";
import { Section } from "../../components/layout.js";
import { formatCompact } from "../../format.js";
import { html } from "../../html.js";
import { buildUpdatedHref, navigateTo } from "../../route.js";
import { TOKEN_CATEGORIES } from "../tokens.js";

/** Render the context tokens by category at each request of the main conversation of `session`. */
export const ContextComposition = ({ session, version, getTurnNumber }) => html`
  <${Section} title="Context over the session" subtitle="The parts are estimates; each total is exact">
    <${QueryResult} result=${useApi("makeup", { session }, { version })}>
      ${({ points }) => html`
        <${CompositionChart} points=${points} getTurnNumber=${getTurnNumber} />
      `}
    <//>
  <//>
`;

function CompositionChart({ points, getTurnNumber }) {
  const series = useMemo(
    () =>
      Object.entries(TOKEN_CATEGORIES)
        .map(([kind, style]) => ({
          ...style,
          values: points.map(({ parts: tokensByCategory }) => tokensByCategory[kind] ?? 0),
        }))
        .filter(({ values }) => values.some(Boolean)),
    [points, getTurnNumber],
  );
  if (!series.length) {
    return html`
      <p class="dim">
        No per-request token counts are available. Some transcripts sum several requests; a live recording
        does not.
      </p>
    `;
  }
  const legendItems = series.map((item) => ({ ...item, valueText: formatCompact(item.values.at(-1)) }));
  const formatXLabel = (index) =>
    getTurnNumber(points[index]?.turn_id) ? `Turn ${getTurnNumber(points[index].turn_id)}` : "";
  return html`
    <${StackedChart}
      label="The composition of the context at each turn"
      height=${190}
      series=${series}
      formatYLabel=${formatCompact}
      formatXLabel=${formatXLabel}
      formatValue=${({ values }, index) => formatCompact(values[index])}
      onSelect=${(index) => navigateTo(buildUpdatedHref({ turn: points[index].turn_id }))}
    />
    <${Legend} items=${legendItems} />
  `;
}

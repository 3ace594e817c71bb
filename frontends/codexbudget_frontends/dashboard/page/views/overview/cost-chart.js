// The chart and table of cost over time.

import { useMemo } from "preact/hooks";
import { useApi } from "../../api.js";
import { StackedChart } from "../../components/chart.js";
import { getSelectedOption, SegmentedControl } from "../../components/controls.js";
import { EmptyState, QueryResult } from "../../components/feedback.js";
import { ColorSwatch, CostLabel, formatCacheHitRate } from "../../components/indicators.js";
import { Section, Table } from "../../components/layout.js";
import {
  capitalize,
  escapeControlCharacters,
  formatAxisDollars,
  formatInteger,
  formatProjectName,
  formatTokenTotal,
} from "../../format.js";
import { html } from "../../html.js";
import { buildViewHref } from "../../route.js";

const GROUP_OPTIONS = { model: "Model", project: "Project", agent: "Agent" };
const RANGE_OPTIONS = { "7d": "7 d", "30d": "30 d", "26w": "26 w", all: "All" };
const PERIOD_BY_RANGE = { "7d": "day", "30d": "day", "26w": "week", all: "month" };
const GROUP_NAME_FORMATTERS = { model: String, project: formatProjectName, agent: capitalize };

/** Render the cost per period for the directory `project`, or for all projects if it is undefined. */
export function CostSection({ project }) {
  const groupBy = getSelectedOption("by", GROUP_OPTIONS);
  const range = getSelectedOption("range", RANGE_OPTIONS, "30d");
  const period = PERIOD_BY_RANGE[range];
  const result = useApi("series", {
    by: groupBy,
    period,
    since: range === "all" ? null : range,
    cwd: project,
  });
  const controls = html`
    <${SegmentedControl} name="by" label="Split by" options=${GROUP_OPTIONS} />
    <${SegmentedControl} name="range" label="Period" options=${RANGE_OPTIONS} defaultValue="30d" />
  `;
  return html`
    <${Section}
      title="Cost by ${period}"
      subtitle=${project && "Including subdirectories"}
      controls=${controls}
    >
      <${QueryResult} result=${result}>
        ${(data) =>
          data.lines.length
            ? html`
                <${CostChart} data=${data} groupBy=${groupBy} />
              `
            : html`
                <${EmptyState} title="No turns in this period" />
              `}
      <//>
    <//>
  `;
}

const DAY_FORMAT = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", timeZone: "UTC" });
const MONTH_FORMAT = new Intl.DateTimeFormat(undefined, { month: "short", year: "numeric", timeZone: "UTC" });

const formatPeriod = (period) =>
  period ? (period.length > 7 ? DAY_FORMAT : MONTH_FORMAT).format(new Date(period)) : "";

function CostChart({ data, groupBy }) {
  const series = useMemo(
    () =>
      data.lines.map((line, index) => ({
        line,
        name: line.others
          ? `${line.others} others`
          : line.name
            ? escapeControlCharacters(GROUP_NAME_FORMATTERS[groupBy](line.name))
            : "Unknown",
        color: line.others
          ? "series-other"
          : groupBy === "agent" && line.name
            ? `agent-${line.name}, var(--series-other)`
            : `series-${index + 1}`,
        values: line.points.map((cost) => cost.usd),
      })),
    [data],
  );
  const rows = series.map(({ line, name, color }) => [
    html`
      <${ColorSwatch} color=${color} />
      ${
        line.name
          ? html`
              <a
                href=${buildViewHref("sessions", { [groupBy]: line.name })}
                title=${escapeControlCharacters(line.name)}
              >
                ${name}
              </a>
            `
          : name
      }
    `,
    formatInteger(line.totals.turns),
    formatTokenTotal(line.totals),
    formatCacheHitRate(line.totals),
    html`
      <${CostLabel} cost=${line.totals.cost} />
    `,
  ]);
  return html`
    <${StackedChart}
      label="Cost over time; the table below has the totals"
      height=${210}
      series=${series}
      formatYLabel=${formatAxisDollars}
      formatXLabel=${(index) => formatPeriod(data.periods[index])}
      formatValue=${({ line }, index) => line.points[index].text}
    />
    <${Table} headings=${[GROUP_OPTIONS[groupBy], "Turns", "Tokens", "Cached", "Cost"]} rows=${rows} />
    <p class="footnote">
      At API prices, also for a subscription. ~ uses an assumed rate; + excludes unpriced turns.
    </p>
  `;
}

// The session column and its filters.

import { AGE_OPTIONS, AGENT_OPTIONS, SearchField, Select, StarIndicator } from "../../components/controls.js";
import { EmptyState, QueryResult } from "../../components/feedback.js";
import { Icon } from "../../components/icon.js";
import {
  AgentLabel,
  CacheExpiry,
  ContextSparkline,
  CostLabel,
  formatCacheHitRate,
  HealthIcon,
  RelativeTime,
} from "../../components/indicators.js";
import { VirtualLinkList } from "../../components/virtual-list.js";
import { escapeControlCharacters, formatProjectName, formatSessionTitle, pluralize } from "../../format.js";
import { html } from "../../html.js";
import { updateRouteParams } from "../../route.js";

const ROW_HEIGHT = 84;
const ORDER_OPTIONS = { "": "Latest", costliest: "Costliest" };

/** Render the filters and the paginated list of the sessions in `result`. */
export function SessionColumn({ result, route, selectedSummary, buildHref }) {
  const { project, session, title, agent, model, since, starred } = route;
  const renderRow = (item) => ({
    key: item.id,
    href: buildHref(item.id),
    content: html`
      <${SessionRow} summary=${item} shouldShowProject=${project == null} />
    `,
  });
  function renderList({ items }) {
    // The selected session may be on a page that is not loaded yet, so prepend it if it is missing.
    const rows =
      selectedSummary && !items.some(({ id }) => id === session) ? [selectedSummary, ...items] : items;
    if (!rows.length) {
      return html`
        <${EmptyState} title="No sessions">
          ${(title || agent || model || since || starred) && "No session matches these filters."}
        <//>
      `;
    }
    return html`
      <${VirtualLinkList}
        label="Sessions"
        items=${rows}
        rowHeight=${ROW_HEIGHT}
        renderRow=${renderRow}
        selectedIndex=${rows.findIndex(({ id }) => id === session)}
        onNearEnd=${result.loadNextPage}
      />
    `;
  }
  return html`
    <section class="column sessions" aria-label="Sessions">
      <header>
        <h2>Sessions</h2>
        <${SearchField}
          id="title-filter"
          label="Filter by title"
          value=${title ?? ""}
          onChange=${(text) => updateRouteParams({ title: text || null })}
        />
        <button
          class="icon-button star"
          aria-label="Only starred sessions"
          title="Only starred"
          aria-pressed=${Boolean(starred)}
          onClick=${() => updateRouteParams({ starred: starred ? null : "true" })}
        >
          <${Icon} name="star" />
        </button>
      </header>
      <div class="filters">
        <${Select} name="agent" label="Agent" options=${AGENT_OPTIONS} />
        <${Select} name="since" label="Period" options=${AGE_OPTIONS} />
        <${Select} name="order" label="Order" options=${ORDER_OPTIONS} />
        ${
          model &&
          html`
            <button title="Remove this filter" onClick=${() => updateRouteParams({ model: null })}>
              ${escapeControlCharacters(model)}
              <${Icon} name="close" />
            </button>
          `
        }
      </div>
      <${QueryResult} result=${result}>${renderList}<//>
    </section>
  `;
}

const SessionRow = ({ summary, shouldShowProject }) => html`
  <span class="row">
    <span class="title" title=${formatSessionTitle(summary)}>${formatSessionTitle(summary)}</span>
    <${StarIndicator} isStarred=${summary.is_starred} />
    <${CostLabel} cost=${summary.totals.cost} />
  </span>
  <span class="row dim">
    <${AgentLabel} name=${summary.agent} />
    <span class="grow">
      ${
        shouldShowProject
          ? escapeControlCharacters(formatProjectName(summary.project))
          : pluralize(summary.totals.turns, "turn")
      }
    </span>
    <${RelativeTime} timestamp=${summary.last_at} />
  </span>
  <span class="row dim">
    <${ContextSparkline} summary=${summary} sampleCount=${16} />
    <span class="grow cache">
      cache ${formatCacheHitRate(summary.totals)}
      <${CacheExpiry} expiresAt=${summary.cache_expires_at} isCompact />
    </span>
    <${HealthIcon} health=${summary.weather} />
  </span>
`;

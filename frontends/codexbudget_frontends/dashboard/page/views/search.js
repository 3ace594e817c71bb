// The full-text search view.

import { usePagedApi } from "../api.js";
import { AGE_OPTIONS, AGENT_OPTIONS, SegmentedControl, Select } from "../components/controls.js";
import { EmptyState, QueryResult } from "../components/feedback.js";
import { AgentLabel, Chip, RelativeTime } from "../components/indicators.js";
import { importStatusStore } from "../connection.js";
import { escapeControlCharacters, formatProjectName, formatSessionTitle } from "../format.js";
import { html } from "../html.js";
import { useLinkNavigation } from "../keyboard.js";
import { buildTurnHref } from "../route.js";

const KIND_OPTIONS = { "": "Everything", prompt: "Prompts", text: "Replies", tool_call: "Tool calls" };
const KIND_LABELS = { prompt: "Prompt", text: "Reply", tool_call: "Tool call" };

/** Render the search filters and the results for the query `route.q`. */
export function SearchView({ route: { q = "", kind, agent, since } }) {
  useLinkNavigation(".search-results a");
  return html`
    <div class="page">
      <div class="page-content narrow">
        <header class="page-header">
          <h1>Search</h1>
          <div class="controls">
            <${SegmentedControl} name="kind" label="Look in" options=${KIND_OPTIONS} />
            <${Select} name="agent" label="Agent" options=${AGENT_OPTIONS} />
            <${Select} name="since" label="Period" options=${AGE_OPTIONS} />
          </div>
        </header>
        ${
          q.trim()
            ? html`
                <${SearchResults} query=${{ q, kind, agent, since }} />
              `
            : html`
                <${EmptyState} title="Type to search">Prompts, replies and tool calls, from every agent.<//>
              `
        }
      </div>
    </div>
  `;
}

function SearchResults({ query }) {
  const result = usePagedApi("search", query);
  const emptyMessage = importStatusStore.useValue().is_running
    ? "Transcripts are still being imported, so more results may appear."
    : "Try fewer words, or widen the filters. Turns recorded without their text cannot be found.";
  return html`
    <${QueryResult} result=${result}>
      ${({ items, next }) =>
        items.length
          ? html`
              <ul class="search-results">
                ${items.map(
                  (hit) => html`
                    <${SearchResult} hit=${hit} />
                  `,
                )}
              </ul>
              ${
                next != null &&
                html`
                  <button class="show-more" onClick=${result.loadNextPage}>Show older matches</button>
                `
              }
            `
          : html`
              <${EmptyState} title="Nothing matches">${emptyMessage}<//>
            `}
    <//>
  `;
}

const SearchResult = ({ hit }) => html`
  <li>
    <a href=${buildTurnHref(hit.session_id, hit.turn_id)}>
      <span class="title">${formatSessionTitle({ ...hit, id: hit.session_id })}</span>
      <${Chip}>${KIND_LABELS[hit.kind] ?? hit.kind}<//>
      <span class="snippet">
        ${hit.snippet.map(([text, isMatch]) =>
          isMatch
            ? html`
                <mark>${escapeControlCharacters(text)}</mark>
              `
            : escapeControlCharacters(text),
        )}
      </span>
      <span class="metadata">
        <${AgentLabel} name=${hit.agent} />
        <span>${escapeControlCharacters(formatProjectName(hit.project))}</span>
        <${RelativeTime} timestamp=${hit.started_at} />
      </span>
    </a>
  </li>
`;

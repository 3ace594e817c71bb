// The turn column, its filter, and the shortcuts that jump between turns.

import { useMemo } from "preact/hooks";
import { useApi } from "../../api.js";
import { Select, StarIndicator } from "../../components/controls.js";
import { EmptyState, QueryResult } from "../../components/feedback.js";
import { Chip } from "../../components/indicators.js";
import { VirtualLinkList } from "../../components/virtual-list.js";
import {
  capitalize,
  escapeControlCharacters,
  formatCompact,
  formatInteger,
  formatPreciseCost,
  formatPreciseDuration,
  formatTimeOfDay,
  summarizeArguments,
} from "../../format.js";
import { html } from "../../html.js";
import { useShortcuts } from "../../keyboard.js";
import { buildUpdatedHref, updateRouteParams } from "../../route.js";
import { toastStore } from "../../store.js";

const ROW_HEIGHT = 54;
const MAX_PAGE_SIZE = 10_000;
const TURN_FILTERS = {
  error: { name: "Errors", field: "has_error", key: "e", singularName: "error" },
  subagent: { name: "Subagents", field: "is_subagent", key: "a", singularName: "subagent turn" },
  mcp: { name: "MCP calls", field: "has_mcp_call", key: "m", singularName: "MCP call" },
  skill: { name: "Skills", field: "has_skill_call", key: "u", singularName: "use of a skill" },
  starred: { name: "Starred", field: "is_starred" },
};
const FILTER_OPTIONS = {
  "": "All turns",
  ...Object.fromEntries(Object.entries(TURN_FILTERS).map(([id, { name }]) => [id, name])),
};

/**
 * Fetch every turn of `session`, and apply the filter `filterName`, a key of `TURN_FILTERS`.
 *
 * Return the query `result`, `allTurns`, `filteredTurns`, and `getTurnNumber(id)`, which counts from 1.
 */
export function useTurns(session, filterName, version) {
  const result = useApi(
    session == null ? null : "turns",
    { session, limit: MAX_PAGE_SIZE },
    { version, pageCount: Infinity },
  );
  return useMemo(() => {
    const allTurns = result.data?.items ?? [];
    const turnNumbersById = new Map(allTurns.map(({ id }, index) => [id, index + 1]));
    const field = TURN_FILTERS[filterName]?.field;
    return {
      result,
      allTurns,
      filteredTurns: field ? allTurns.filter((turnSummary) => turnSummary[field]) : allTurns,
      getTurnNumber: (id) => turnNumbersById.get(id),
    };
  }, [result.data, result.error, filterName]);
}

/** Select the next turn after `currentTurnId` whose `field` is true, wrapping around at the end. */
function jumpToMatchingTurn({ filteredTurns }, currentTurnId, { field, singularName }, isReversed) {
  const orderedTurns = isReversed ? filteredTurns.toReversed() : filteredTurns;
  const startIndex = orderedTurns.findIndex(({ id }) => id === currentTurnId) + 1;
  const matchingTurn = [...orderedTurns.slice(startIndex), ...orderedTurns.slice(0, startIndex)].find(
    (turnSummary) => turnSummary[field],
  );
  if (matchingTurn) updateRouteParams({ turn: matchingTurn.id });
  else toastStore.set({ text: `There is no ${singularName} in these turns.` });
}

/** Render the list of `turns`, which is the return value of `useTurns`. */
export function TurnColumn({ turns, selectedId }) {
  const shortcuts = Object.values(TURN_FILTERS)
    .filter(({ key }) => key)
    .flatMap((filter) => [
      [filter.key, () => jumpToMatchingTurn(turns, selectedId, filter, false)],
      [filter.key.toUpperCase(), () => jumpToMatchingTurn(turns, selectedId, filter, true)],
    ]);
  useShortcuts(Object.fromEntries(shortcuts));
  const renderRow = (turnSummary) => ({
    key: turnSummary.id,
    href: buildUpdatedHref({ turn: turnSummary.id }),
    content: html`
      <${TurnRow} turnSummary=${turnSummary} turnNumber=${turns.getTurnNumber(turnSummary.id)} />
    `,
  });
  return html`
    <section class="column turns" aria-label="Turns">
      <header>
        <h2>Turns</h2>
        <span class="dim grow">${turns.result.data && formatInteger(turns.filteredTurns.length)}</span>
        <${Select} name="only" label="Show" options=${FILTER_OPTIONS} />
      </header>
      <${QueryResult} result=${turns.result}>
        ${() =>
          turns.filteredTurns.length
            ? html`
                <${VirtualLinkList}
                  label="Turns"
                  items=${turns.filteredTurns}
                  rowHeight=${ROW_HEIGHT}
                  renderRow=${renderRow}
                  selectedIndex=${turns.filteredTurns.findIndex(({ id }) => id === selectedId)}
                  shouldFollowEnd
                />
              `
            : html`
                <${EmptyState} title="No matching turns" />
              `}
      <//>
    </section>
  `;
}

/** Return a short label for a turn: its purpose, the tools that it called, or its outcome. */
export function formatTurnName({ purpose, calls, status, responses }) {
  if (purpose) return capitalize(escapeControlCharacters(purpose));
  const toolNames = [...new Set(calls.flatMap((call) => call.skill ?? call.names))];
  if (toolNames.length)
    return escapeControlCharacters(
      toolNames.map((name) => name.replace(/^mcp__/, "").replace("__", ": ")).join(", "),
    );
  return status === "failed" ? "Failed" : responses > 1 ? `${responses} responses` : "Reply";
}

const TurnRow = ({ turnSummary, turnNumber }) => html`
  <span class="turn-row ${turnSummary.is_subagent ? "subagent" : ""}">
    <span class="number">${turnNumber}</span>
    ${
      turnSummary.is_subagent &&
      html`
        <span class="visually-hidden">Subagent</span>
      `
    }
    <span class="row">
      <span class="title">
        ${`${formatTurnName(turnSummary)} `}
        <span class="call-summary">
          ${summarizeArguments(turnSummary.calls[0]?.arguments) || escapeControlCharacters(turnSummary.label)}
        </span>
      </span>
      <${StarIndicator} isStarred=${turnSummary.is_starred} />
      ${
        turnSummary.is_edited &&
        html`
          <${Chip} tone="ready">edited<//>
        `
      }
      ${
        turnSummary.broke_cache &&
        !turnSummary.has_error &&
        html`
          <${Chip} tone="yellow">cache miss<//>
        `
      }
      ${
        turnSummary.has_error &&
        html`
          <${Chip} tone="red">error<//>
        `
      }
    </span>
    <span class="row dim">
      <span class="grow">
        ${[
          formatTimeOfDay(turnSummary.started_at),
          turnSummary.duration_seconds != null && formatPreciseDuration(turnSummary.duration_seconds),
          turnSummary.context_tokens != null && formatCompact(turnSummary.context_tokens),
        ]
          .filter(Boolean)
          .join(" · ")}
      </span>
      <span>${formatPreciseCost(turnSummary.cost)}</span>
    </span>
  </span>
`;

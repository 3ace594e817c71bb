// The sessions view: columns of projects, sessions and turns, and a detail pane.
//
// The navigation keys act on the column of the innermost selection.

import { useLayoutEffect } from "preact/hooks";
import { useApi, usePagedApi } from "../../api.js";
import { QueryResult } from "../../components/feedback.js";
import { Icon } from "../../components/icon.js";
import { escapeControlCharacters, formatProjectName, formatSessionTitle } from "../../format.js";
import { html } from "../../html.js";
import { getItemAtOffset, useShortcuts } from "../../keyboard.js";
import { buildUpdatedHref, navigateTo, updateRouteParams } from "../../route.js";
import { TurnDetail } from "../turn/detail.js";
import { buildProjectRows, ProjectColumn, ProjectDetail } from "./projects.js";
import { SessionColumn } from "./session-column.js";
import { SessionDetail } from "./session-detail.js";
import { TurnColumn, useTurns } from "./turn-column.js";

const buildProjectHref = (project) => buildUpdatedHref({ project, session: null, turn: null });
const buildSessionHref = (session) => buildUpdatedHref({ session, turn: null });

/** Render the columns and the detail pane for the project, session and turn that `route` selects. */
export function SessionsView({ route }) {
  const { project, session, turn, title, agent, model, since, starred, order } = route;
  const activeColumn = turn != null ? "turn" : session != null ? "session" : "project";
  const projectsResult = usePagedApi("projects", {});
  const sessionsResult = usePagedApi("sessions", { project, title, agent, model, since, starred, order });
  const summaryResult = useApi(session == null ? null : "session", { session });
  // An active agent changes the history constantly, so refetch only when this session's `version` changes.
  const version = summaryResult.data
    ? `${summaryResult.data.totals.turns} ${summaryResult.data.last_at}`
    : null;
  const turns = useTurns(session, route.only, version);
  const turnResult = useApi(turn == null ? null : "turn", { turn });
  useLayoutEffect(() => {
    if (session == null && turnResult.data)
      updateRouteParams({ session: turnResult.data.brief.session_id ?? "" });
  }, [session, turnResult.data]);

  const columns = {
    project: {
      getIds: () => buildProjectRows(projectsResult).map(({ id }) => id),
      selectedId: project,
      buildHref: buildProjectHref,
    },
    session: {
      getIds: () => (sessionsResult.data?.items ?? []).map(({ id }) => id),
      selectedId: session,
      buildHref: buildSessionHref,
    },
    turn: {
      getIds: () => turns.filteredTurns.map(({ id }) => id),
      selectedId: turn,
      buildHref: (id) => buildUpdatedHref({ turn: id }),
    },
  };
  useColumnShortcuts(columns, activeColumn);

  const turnNumber = turns.getTurnNumber(turn);
  return html`
    <nav class="breadcrumb" aria-label="Breadcrumb">
      <a href=${buildProjectHref(project)}>
        ${project == null ? "All projects" : escapeControlCharacters(formatProjectName(project))}
      </a>
      ${
        summaryResult.data &&
        html`
          <${Icon} name="chevron" />
          <a href=${buildSessionHref(session)}>${formatSessionTitle(summaryResult.data)}</a>
        `
      }
      ${
        turnNumber &&
        html`
          <${Icon} name="chevron" />
          <span>Turn ${turnNumber}</span>
        `
      }
      <span class="key-hints" aria-hidden="true">
        <span>
          <kbd>j</kbd>
          <kbd>k</kbd>
          move
        </span>
        <span>
          <kbd>h</kbd>
          <kbd>l</kbd>
          column
        </span>
        ${
          session != null &&
          html`
            <span>
              <kbd>e</kbd>
              next error
            </span>
          `
        }
        <span>
          <kbd>?</kbd>
          keys
        </span>
      </span>
    </nav>
    <div class="columns" data-depth=${activeColumn}>
      <${ProjectColumn} result=${projectsResult} selectedId=${project} buildHref=${buildProjectHref} />
      <${SessionColumn}
        result=${sessionsResult}
        route=${route}
        selectedSummary=${summaryResult.data}
        buildHref=${buildSessionHref}
      />
      ${
        session != null &&
        html`
          <${TurnColumn} key=${session} turns=${turns} selectedId=${turn} />
        `
      }
      ${
        activeColumn === "project" &&
        html`
          <${ProjectDetail} path=${project} projectsResult=${projectsResult} />
        `
      }
      ${
        activeColumn === "session" &&
        html`
          <${QueryResult} result=${summaryResult} entityName="session">
            ${(data) => html`
              <${SessionDetail} summary=${data} version=${version} getTurnNumber=${turns.getTurnNumber} />
            `}
          <//>
        `
      }
      ${
        activeColumn === "turn" &&
        html`
          <${TurnDetail} result=${turnResult} turnNumber=${turnNumber} version=${version} />
        `
      }
    </div>
  `;
}

/** Bind the keys that move the selection within `activeColumn` and between `columns`. */
function useColumnShortcuts(columns, activeColumn) {
  function moveSelection(offset) {
    const { getIds, selectedId, buildHref } = columns[activeColumn];
    const itemIds = getIds();
    if (itemIds.length)
      navigateTo(buildHref(getItemAtOffset(itemIds, (id) => id === selectedId, offset)), { replace: true });
  }
  function enterNextColumn() {
    const nextColumn = { project: columns.session, session: columns.turn }[activeColumn];
    if (!nextColumn) return focusDetail();
    const [firstId] = nextColumn.getIds();
    if (firstId !== undefined) navigateTo(nextColumn.buildHref(firstId));
  }
  function leaveColumn() {
    if (document.activeElement.closest(".detail")) return document.activeElement.blur();
    if (activeColumn !== "project") navigateTo(buildUpdatedHref({ [activeColumn]: null }));
  }
  const focusDetail = () => document.querySelector(".detail-body")?.focus();
  const [selectNext, selectPrevious] = [() => moveSelection(1), () => moveSelection(-1)];
  useShortcuts({
    ...{ j: selectNext, ArrowDown: selectNext, k: selectPrevious, ArrowUp: selectPrevious },
    ...{
      l: enterNextColumn,
      ArrowRight: enterNextColumn,
      Enter: enterNextColumn,
      h: leaveColumn,
      ArrowLeft: leaveColumn,
      Escape: leaveColumn,
    },
    g: () => moveSelection(-Infinity),
    G: () => moveSelection(Infinity),
    d: focusDetail,
    f: () => document.getElementById("title-filter").select(),
  });
}

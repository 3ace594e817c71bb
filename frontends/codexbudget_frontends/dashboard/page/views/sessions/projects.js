// The project column and the project detail pane.

import { useApi } from "../../api.js";
import { StarButton, StarIndicator } from "../../components/controls.js";
import { QueryResult } from "../../components/feedback.js";
import { CostLabel, formatCacheHitRate, Stat, TotalsStats } from "../../components/indicators.js";
import { DetailPane } from "../../components/layout.js";
import { VirtualLinkList } from "../../components/virtual-list.js";
import { escapeControlCharacters, formatProjectName, pluralize } from "../../format.js";
import { html } from "../../html.js";
import { CostSection } from "../overview/cost-chart.js";
import { Onboarding } from "../overview/page.js";

const ROW_HEIGHT = 54;

/** Return the list rows for the projects in `result`. The first row represents all projects. */
export const buildProjectRows = (result) => [
  { id: undefined },
  ...(result.data?.items ?? []).map((project) => ({ ...project, id: project.path ?? "" })),
];

/** Render the paginated list of the projects in `result`. */
export function ProjectColumn({ result, selectedId, buildHref }) {
  const rows = buildProjectRows(result);
  const renderRow = ({ id, sessions: sessionCount, totals, is_starred }) => ({
    key: id === undefined ? "all" : `at ${id}`,
    href: buildHref(id),
    content:
      id === undefined
        ? html`
            <span class="row"><span class="title">All projects</span></span>
          `
        : html`
            <span class="row" title=${escapeControlCharacters(id)}>
              <span class="title">${escapeControlCharacters(formatProjectName(id))}</span>
              <${StarIndicator} isStarred=${is_starred} />
            </span>
            <span class="row dim">
              <span class="grow">${pluralize(sessionCount, "session")}</span>
              <${CostLabel} cost=${totals.cost} />
            </span>
          `,
  });
  return html`
    <section class="column projects" aria-label="Projects">
      <header><h2>Projects</h2></header>
      <${VirtualLinkList}
        label="Projects"
        items=${rows}
        rowHeight=${ROW_HEIGHT}
        renderRow=${renderRow}
        selectedIndex=${rows.findIndex(({ id }) => id === selectedId)}
        onNearEnd=${result.loadNextPage}
      />
    </section>
  `;
}

/** Render the totals and cost chart of the project at `path`, or of all projects if it is undefined. */
export function ProjectDetail({ path, projectsResult }) {
  const overallTotalsResult = useApi(path == null ? "totals" : null);
  const project = buildProjectRows(projectsResult).find(({ id }) => id === path);
  const totals = path == null ? overallTotalsResult.data : project?.totals;
  return html`
    <${DetailPane}
      label="Project"
      resetKey=${path}
      title=${path == null ? "All projects" : escapeControlCharacters(formatProjectName(path))}
      metadata=${path == null ? "Everything in the history" : escapeControlCharacters(path)}
      actions=${
        project?.path &&
        html`
          <${StarButton} kind="project" name=${path} isStarred=${project.is_starred} />
        `
      }
    >
      <${QueryResult} result=${projectsResult}>
        ${({ items }) =>
          items.length === 0
            ? html`
                <${Onboarding} />
              `
            : html`
                ${
                  totals &&
                  html`
                    <dl class="stats">
                      <${TotalsStats} totals=${totals} />
                      <${Stat} label="Cache hits" value=${formatCacheHitRate(totals)}>Of all input<//>
                    </dl>
                  `
                }
                ${
                  path !== "" &&
                  html`
                    <${CostSection} project=${path} />
                  `
                }
              `}
      <//>
    <//>
  `;
}

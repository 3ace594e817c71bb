// The detail pane of a turn.

import { getSelectedOption, StarButton, Tabs } from "../../components/controls.js";
import { QueryResult, UnavailableMessage } from "../../components/feedback.js";
import { Chip } from "../../components/indicators.js";
import { DetailPane } from "../../components/layout.js";
import { escapeControlCharacters, formatDateTime } from "../../format.js";
import { html } from "../../html.js";
import { LanesSection } from "../sessions/lanes.js";
import { SystemPrompts } from "../sessions/prompts.js";
import { formatTurnName } from "../sessions/turn-column.js";
import { RequestChanges, ToolSchemas } from "./changes.js";
import { RawMessage } from "./raw.js";
import { TurnTimeline } from "./timeline.js";
import { TurnUsage } from "./usage.js";

const TABS = {
  timeline: "Timeline",
  usage: "Cost and time",
  change: "Changes",
  system: "System",
  lanes: "Lanes",
  request: "Request",
  response: "Response",
};
/** For each tab, the key of `detail.missing` under which the API explains why the tab has no data. */
const MISSING_KEY_BY_TAB = { change: "change", system: "system", request: "raw", response: "raw" };

/** Render the turn in `result`, with the tab that the `tab` route parameter selects. */
export function TurnDetail({ result, turnNumber, version }) {
  const tab = getSelectedOption("tab", TABS);
  const turnSummary = result.data?.brief;
  return html`
    <${DetailPane}
      label="Turn"
      resetKey=${turnSummary?.id + tab}
      title=${html`
        <span class="dim">${`Turn ${turnNumber ?? ""} `}</span>
        ${turnSummary && formatTurnName(turnSummary)}
      `}
      metadata=${
        turnSummary &&
        html`
          <${TurnMetadata} detail=${result.data} />
        `
      }
      actions=${
        turnSummary &&
        html`
          <${StarButton} kind="turn" name=${turnSummary.id} isStarred=${turnSummary.is_starred} />
        `
      }
      tabs=${html`
        <${Tabs} name="tab" options=${TABS} />
      `}
    >
      <${QueryResult} result=${result} entityName="turn">
        ${(detail) => html`
          <${TabContent} tab=${tab} detail=${detail} version=${version} />
        `}
      <//>
    <//>
  `;
}

const TurnMetadata = ({ detail: { brief: turnSummary, change: requestDiff, is_edited } }) => html`
  <span>${escapeControlCharacters(turnSummary.model ?? "Unknown model")}</span>
  <span>${formatDateTime(turnSummary.started_at)}</span>
  ${
    turnSummary.is_subagent &&
    html`
      <${Chip}>subagent<//>
    `
  }
  ${
    turnSummary.source === "import" &&
    html`
      <${Chip} title="Read from the agent's transcript">imported<//>
    `
  }
  ${
    is_edited &&
    html`
      <${Chip} tone="ready">edited<//>
    `
  }
  ${
    requestDiff?.broke_cache &&
    html`
      <${Chip} tone="yellow">cache miss<//>
    `
  }
  ${
    ["failed", "incomplete"].includes(turnSummary.status) &&
    html`
      <${Chip} tone="red">${turnSummary.status}<//>
    `
  }
`;

function TabContent({ tab, detail, version }) {
  const { brief: turnSummary, missing: missingReasons } = detail;
  const session = turnSummary.session_id ?? "";
  if (missingReasons[MISSING_KEY_BY_TAB[tab]])
    return html`
      <${UnavailableMessage} text=${missingReasons[MISSING_KEY_BY_TAB[tab]]} />
    `;
  switch (tab) {
    case "timeline":
      return html`
        <${TurnTimeline} detail=${detail} />
      `;
    case "usage":
      return html`
        <${TurnUsage} detail=${detail} />
      `;
    case "change":
      return html`
        <${RequestChanges} detail=${detail} />
      `;
    case "system":
      return html`
        <${SystemPrompts} session=${session} version=${version} currentTurn=${detail} />
        <${ToolSchemas} tools=${detail.tools} />
      `;
    case "lanes":
      return html`
        <${LanesSection} session=${session} version=${version} selectedTurnId=${turnSummary.id} />
      `;
    default:
      return html`
        <${RawMessage} turn=${turnSummary.id} direction=${tab} />
      `;
  }
}

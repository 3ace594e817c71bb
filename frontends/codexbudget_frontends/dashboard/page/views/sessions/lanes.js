// A swimlane chart of a session's threads on one time axis.

import { useMemo } from "preact/hooks";
import { useApi } from "../../api.js";
import { getSelectedOption, SegmentedControl } from "../../components/controls.js";
import { Callout, QueryResult } from "../../components/feedback.js";
import { Legend } from "../../components/indicators.js";
import { Section } from "../../components/layout.js";
import {
  capitalize,
  escapeControlCharacters,
  formatPreciseDuration,
  formatTimeOfDay,
  pluralize,
} from "../../format.js";
import { html } from "../../html.js";
import { buildUpdatedHref } from "../../route.js";

/** Longer idle gaps are collapsed to this length, so that they do not take up most of the axis. */
const MAX_GAP_SECONDS = 30;
const ZOOM_OPTIONS = { 1: "Fit", 4: "4×", 16: "16×" };
const TICKS_PER_VIEWPORT = 4;
const GAP_MARKERS_PER_VIEWPORT = 6;
const SPAN_STYLES = {
  main: { name: "Main", color: "series-1" },
  subagent: { name: "Subagent", color: "series-2" },
  side: { name: "Side call", color: "series-other" },
  error: { name: "Error", color: "red" },
};

/** Render a lane for each thread of `session`, and highlight the turn `selectedTurnId`. */
export const LanesSection = ({ session, version, selectedTurnId }) => html`
  <${Section}
    title="Lanes"
    subtitle="Long pauses are folded"
    controls=${html`
      <${SegmentedControl} name="zoom" label="Zoom" options=${ZOOM_OPTIONS} />
    `}
  >
    <${QueryResult} result=${useApi("lanes", { session }, { version })}>
      ${(lanes) => html`
        <${LaneChart} lanes=${lanes} selectedTurnId=${selectedTurnId} />
      `}
    <//>
  <//>
`;

/**
 * Position the spans of `lanes` on an axis whose long idle gaps are collapsed.
 *
 * Return each span's start offset, the collapsed gaps (longest first), the axis length, and a function that
 * converts an offset to a Unix timestamp. Offsets and lengths are in seconds.
 */
function computeAxisLayout(lanes) {
  const spans = lanes.flatMap((lane) => lane.spans).filter((span) => span.started_at != null);
  spans.sort((a, b) => a.started_at - b.started_at);
  const [startOffsets, gaps] = [new Map(), []];
  let timestampShift = spans[0]?.started_at;
  let endOffset = 0;
  for (const span of spans) {
    const collapsedSeconds = span.started_at - timestampShift - endOffset - MAX_GAP_SECONDS;
    if (collapsedSeconds > 0) {
      gaps.push({ offset: endOffset + MAX_GAP_SECONDS / 2, collapsedSeconds });
      timestampShift += collapsedSeconds;
    }
    startOffsets.set(span, span.started_at - timestampShift);
    endOffset = Math.max(endOffset, startOffsets.get(span) + (span.duration_seconds ?? 0));
  }
  function getTimestamp(offset) {
    const precedingSpan = spans.findLast((span) => startOffsets.get(span) <= offset);
    return precedingSpan.started_at + offset - startOffsets.get(precedingSpan);
  }
  gaps.sort((a, b) => b.collapsedSeconds - a.collapsedSeconds);
  return { startOffsets, gaps, length: endOffset || 1, getTimestamp };
}

function LaneChart({ lanes, selectedTurnId }) {
  const {
    startOffsets,
    gaps,
    length: axisSeconds,
    getTimestamp,
  } = useMemo(() => computeAxisLayout(lanes), [lanes]);
  if (!startOffsets.size)
    return html`
      <${Callout}>These turns have no recorded start time.<//>
    `;
  const zoom = Number(getSelectedOption("zoom", ZOOM_OPTIONS));
  const toAxisPercent = (seconds) => `${(100 * seconds) / axisSeconds}%`;
  const ticks = Array.from(
    { length: TICKS_PER_VIEWPORT * zoom },
    (_, index) => (index * axisSeconds) / (TICKS_PER_VIEWPORT * zoom),
  );
  const renderSpan = (span, lane) => html`
    <a
      tabindex="-1"
      href=${buildUpdatedHref({ turn: span.turn_id })}
      class=${span.turn_id === selectedTurnId ? "selected" : span.has_error ? "failed" : ""}
      title="${formatTimeOfDay(span.started_at)}, ${formatPreciseDuration(span.duration_seconds)}"
      style=${{
        left: toAxisPercent(startOffsets.get(span)),
        width: toAxisPercent(span.duration_seconds ?? 0),
        background: `var(--${SPAN_STYLES[span.has_error ? "error" : (lane.role ?? "main")].color})`,
      }}
    />
  `;
  return html`
    <div class="lanes">
      <div class="lane-names">
        ${lanes.map(
          (lane) => html`
            <a
              href=${buildUpdatedHref({ turn: lane.spans[0]?.turn_id })}
              title=${escapeControlCharacters(lane.label)}
            >
              <span class="title">${capitalize(escapeControlCharacters(lane.label))}</span>
              <span class="dim grow">${pluralize(lane.totals.turns, "turn")} · ${lane.totals.cost.text}</span>
            </a>
          `,
        )}
      </div>
      <div class="lane-tracks" tabindex="0" role="img" aria-label="When each lane's turns ran">
        <div style=${{ width: `${100 * zoom}%` }}>
          <div class="axis">
            ${ticks.map(
              (offset) => html`
                <span style=${{ left: toAxisPercent(offset) }}>${formatTimeOfDay(getTimestamp(offset))}</span>
              `,
            )}
          </div>
          ${gaps.slice(0, GAP_MARKERS_PER_VIEWPORT * zoom).map(
            ({ offset }) => html`
              <i class="gap-marker" style=${{ left: toAxisPercent(offset) }} />
            `,
          )}
          ${lanes.map(
            (lane) => html`
              <div class="track">
                ${lane.spans.filter((span) => startOffsets.has(span)).map((span) => renderSpan(span, lane))}
              </div>
            `,
          )}
        </div>
      </div>
    </div>
    <${Legend} items=${Object.values(SPAN_STYLES)} />
    ${
      [...startOffsets.keys()].some((span) => span.duration_seconds == null) &&
      html`
        <p class="footnote">Transcripts do not record durations, so imported turns are drawn as ticks.</p>
      `
    }
  `;
}

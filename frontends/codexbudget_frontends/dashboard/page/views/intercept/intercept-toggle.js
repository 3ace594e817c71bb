// Controls that enable (arm) and disable request interception.

import { postCommand, useApi } from "../../api.js";
import { getSelectedOption, Select } from "../../components/controls.js";
import { Icon } from "../../components/icon.js";
import { interceptStore } from "../../connection.js";
import { formatDuration, formatSessionTitle } from "../../format.js";
import { html } from "../../html.js";
import { useShortcuts } from "../../keyboard.js";

const ALL_SESSIONS = "*";
const TIMEOUT_OPTIONS = { 120: "Hold for 2 min", 240: "Hold for 4 min", 30: "Hold for 30 s" };

/** Arm or disarm `session`, with the timeout that the `wait` route parameter selects. */
const setArmed = (session, isArmed) =>
  postCommand("arm", {
    session,
    on: isArmed,
    timeout_seconds: Number(getSelectedOption("wait", TIMEOUT_OPTIONS, "120")),
  });

/** Render a button that arms or disarms `session`, bound to the `i` key. */
export function InterceptToggle({ session }) {
  const isArmed = Object.hasOwn(interceptStore.useValue().armed, session);
  useShortcuts({ i: () => setArmed(session, !isArmed) });
  return html`
    <button
      class="arm"
      aria-pressed=${isArmed}
      title="Hold this session's requests for you to review (i)"
      onClick=${() => setArmed(session, !isArmed)}
    >
      <${Icon} name="pause" />
      ${isArmed ? "Armed" : "Intercept"}
    </button>
  `;
}

/** Render one switch for all sessions, and one for each session that is live or armed. */
export function InterceptToggleList() {
  const { armed } = interceptStore.useValue();
  const liveSessions = (useApi("live", {}, { pollIntervalSeconds: 30 }).data ?? [])
    .map(({ summary }) => summary)
    .filter(({ id }) => id);
  const titlesById = new Map([
    [ALL_SESSIONS, "Every session"],
    ...liveSessions.map((summary) => [summary.id, formatSessionTitle(summary)]),
  ]);
  const sessionIds = new Set([...titlesById.keys(), ...Object.keys(armed)]);
  return html`
    <header>
      <h2 class="grow">Arm</h2>
      <${Select}
        name="wait"
        label="How long a request is held"
        options=${TIMEOUT_OPTIONS}
        defaultValue="120"
      />
    </header>
    <ul class="switches">
      ${[...sessionIds].map((session) => {
        const isArmed = Object.hasOwn(armed, session);
        return html`
          <li key=${session}>
            <button role="switch" aria-checked=${isArmed} onClick=${() => setArmed(session, !isArmed)}>
              <span class="title">
                ${
                  titlesById.get(session) ??
                  html`
                    <${SessionTitle} session=${session} />
                  `
                }
              </span>
              ${
                isArmed &&
                html`
                  <span class="dim">${formatDuration(armed[session])}</span>
                `
              }
            </button>
          </li>
        `;
      })}
    </ul>
  `;
}

/** Fetch and render the title of the session with the id `session`. */
export function SessionTitle({ session }) {
  const { data: summary } = useApi(session ? "session" : null, { session });
  return summary ? formatSessionTitle(summary) : "A new session";
}

// The editor of a held request. It edits either individual text fields or the whole JSON body.

import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { postCommand, useApi } from "../../api.js";
import { getSelectedOption, Tabs } from "../../components/controls.js";
import { Callout, QueryResult } from "../../components/feedback.js";
import { AgentLabel, Chip } from "../../components/indicators.js";
import { DetailPane } from "../../components/layout.js";
import { interceptStore } from "../../connection.js";
import { capitalize, escapeControlCharacters, formatCountdown } from "../../format.js";
import { html } from "../../html.js";
import { clockStore, toastStore } from "../../store.js";
import { HeadersSection } from "../turn/raw.js";
import { SessionTitle } from "./intercept-toggle.js";
import {
  findTextFields,
  normalizeLineEndings,
  parseJsonLosslessly,
  restoreLineEndings,
  setTextField,
} from "./text-fields.js";

const TABS = { texts: "Texts", json: "JSON", headers: "Headers" };
const INITIAL_FIELD_LIMIT = 6;
const EXPIRY_WARNING_SECONDS = 20;
const NO_LONGER_HELD_MESSAGE =
  "That request is no longer held. It timed out, or was dropped or decided elsewhere.";

/** The edited JSON of each request. It is module state, so that an edit survives navigation. */
const draftsByRequestId = new Map();

/** Delete the draft of each request that is not in `heldRequests`. */
export function pruneDrafts(heldRequests) {
  for (const id of draftsByRequestId.keys())
    if (!heldRequests.some((request) => request.id === id)) draftsByRequestId.delete(id);
}

/** Render the time until the held `request` is rejected automatically. */
export function ExpiryCountdown({ request }) {
  const remainingSeconds = request.expires_at - clockStore.useValue();
  return html`
    <${Chip}
      tone=${remainingSeconds < EXPIRY_WARNING_SECONDS ? "red" : "yellow"}
      title="Time until the request is rejected"
    >
      ${formatCountdown(remainingSeconds)}
    <//>
  `;
}

/** Render the editor of the held `request`, with its Forward and Reject buttons. */
export function HeldRequestEditor({ request }) {
  const { id } = request;
  const result = useApi("held", { id }, { isImmutable: true });
  const [draft, setDraft] = useState(draftsByRequestId.get(id));
  const originalJson = useMemo(
    () => result.data && JSON.stringify(parseJsonLosslessly(result.data.body), null, 2),
    [result.data],
  );
  const isEdited = draft !== undefined && draft !== originalJson;
  const tab = getSelectedOption("edit", TABS);

  function saveDraft(text) {
    draftsByRequestId.set(id, text);
    setDraft(text);
  }
  const isDecidedRef = useRef(false);
  useLayoutEffect(
    () => () => {
      const isHeld = interceptStore.value.held.some((heldRequest) => heldRequest.id === id);
      if (!isHeld && !isDecidedRef.current) toastStore.set({ text: NO_LONGER_HELD_MESSAGE, isError: true });
    },
    [],
  );
  async function submitDecision(event, path, extraFields, successMessage) {
    // Ignore the second click of a double click, which would decide the next request before it is read.
    if (event.detail > 1) return;
    isDecidedRef.current = true;
    if (await postCommand(path, { id, ...extraFields })) toastStore.set({ text: successMessage });
    else isDecidedRef.current = false;
  }
  const rejectRequest = (event) => submitDecision(event, "reject", {}, "Rejected. Nothing was sent.");
  const forwardRequest = (event) =>
    submitDecision(
      event,
      "forward",
      isEdited && { body: draft },
      `Forwarded${isEdited ? " with your edit" : ""}.`,
    );
  return html`
    <${DetailPane}
      label="Held request"
      resetKey=${tab}
      title=${html`
        <${SessionTitle} session=${request.session_id} />
      `}
      tabs=${html`
        <${Tabs} name="edit" options=${TABS} />
      `}
      metadata=${html`
        <${AgentLabel} name=${request.agent} />
        <span>${escapeControlCharacters(request.model)}</span>
        <span>${request.transport === "websocket" ? "WebSocket" : "HTTP"}</span>
        ${
          request.role === "subagent" &&
          html`
            <${Chip}>subagent<//>
          `
        }
        ${
          request.is_budgeted &&
          html`
            <${Chip}>budget check follows<//>
          `
        }
        <span>
          ${"Rejected in "}
          <${ExpiryCountdown} request=${request} />
        </span>
      `}
      actions=${html`
        ${
          isEdited &&
          html`
            <button onClick=${() => saveDraft(undefined)}>Undo</button>
          `
        }
        <button class="danger" onClick=${rejectRequest}>Reject</button>
        <button class="primary" onClick=${forwardRequest}>
          ${isEdited ? "Forward the edit" : "Forward"}
        </button>
      `}
    >
      <${QueryResult} result=${result}>
        ${() => html`
          ${
            tab === "texts" &&
            html`
              <${TextFieldList} json=${draft ?? originalJson} onEdit=${saveDraft} />
            `
          }
          ${
            tab === "json" &&
            html`
              <textarea
                class="json-editor"
                aria-label="Request body"
                spellcheck=${false}
                value=${draft ?? originalJson}
                onInput=${(event) => saveDraft(event.target.value)}
              />
            `
          }
          ${
            tab === "headers" &&
            html`
              <${HeadersSection} headers=${request.headers} />
            `
          }
        `}
      <//>
    <//>
  `;
}

/** Render an input for each text field of `json`, newest first. `onEdit` receives the updated JSON. */
function TextFieldList({ json, onEdit }) {
  const [limit, setLimit] = useState(INITIAL_FIELD_LIMIT);
  const body = parseJsonLosslessly(json);
  if (!body)
    return html`
      <${Callout} tone="red">The JSON is not valid. Fix it in the JSON tab, or choose Undo.<//>
    `;
  const updateField = (path, originalText, editedText) =>
    onEdit(setTextField(body, path, restoreLineEndings(originalText, editedText)));
  const textFields = findTextFields(body).reverse();
  if (!textFields.length)
    return html`
      <${Callout}>This request has no text. Its JSON can still be edited.<//>
    `;
  return html`
    <p class="dim">
      Newest first. The agent does not receive your edit, so a later request may repeat the original text.
    </p>
    ${textFields.slice(0, limit).map(
      ({ path, author, text }) => html`
        <label class="field" key=${path.join()}>
          <span>
            <b>${capitalize(escapeControlCharacters(author).replaceAll("_", " "))}</b>
            <code class="dim">${escapeControlCharacters(path.join("."))}</code>
            ${
              escapeControlCharacters(text) !== text &&
              html`
                <${Chip} tone="yellow">has hidden characters<//>
              `
            }
          </span>
          <textarea
            rows="4"
            spellcheck=${false}
            value=${normalizeLineEndings(text)}
            onInput=${(event) => updateField(path, text, event.target.value)}
          />
        </label>
      `,
    )}
    ${
      textFields.length > limit &&
      html`
        <button class="show-more" onClick=${() => setLimit(limit * 4)}>
          Show earlier texts (${textFields.length - limit} remaining)
        </button>
      `
    }
  `;
}

// The intercept view: the armed sessions and the held requests.

import { useEffect } from "preact/hooks";
import { EmptyState } from "../../components/feedback.js";
import { AgentLabel } from "../../components/indicators.js";
import { VirtualLinkList } from "../../components/virtual-list.js";
import { interceptStore } from "../../connection.js";
import { escapeControlCharacters, formatBytes } from "../../format.js";
import { html } from "../../html.js";
import { useLinkNavigation } from "../../keyboard.js";
import { buildUpdatedHref } from "../../route.js";
import { ExpiryCountdown, HeldRequestEditor, pruneDrafts } from "./editor.js";
import { InterceptToggleList, SessionTitle } from "./intercept-toggle.js";

const ROW_HEIGHT = 58;

/** Render the list of held requests, and the editor of the one that `route.held` selects. */
export function InterceptView({ route }) {
  const { armed, held: heldRequests } = interceptStore.useValue();
  const selectedRequest = heldRequests.find(({ id }) => id === route.held) ?? heldRequests[0];
  useEffect(() => pruneDrafts(heldRequests), [heldRequests]);
  useLinkNavigation(".held .list a");
  const renderRow = (request) => ({
    key: request.id,
    href: buildUpdatedHref({ held: request.id }),
    content: html`
      <span class="row">
        <span class="title"><${SessionTitle} session=${request.session_id} /></span>
        <${ExpiryCountdown} request=${request} />
      </span>
      <span class="row dim">
        <${AgentLabel} name=${request.agent} />
        <span class="grow">${escapeControlCharacters(request.purpose ?? request.model)}</span>
        ${formatBytes(request.size_bytes)}
      </span>
    `,
  });
  return html`
    <div class="columns">
      <section class="column held" aria-label="Intercept">
        <${InterceptToggleList} />
        <header>
          <h2>Held</h2>
          <span class="dim">${heldRequests.length}</span>
        </header>
        <${VirtualLinkList}
          label="Held requests"
          items=${heldRequests}
          rowHeight=${ROW_HEIGHT}
          renderRow=${renderRow}
          selectedIndex=${heldRequests.indexOf(selectedRequest)}
        />
      </section>
      ${
        selectedRequest
          ? html`
              <${HeldRequestEditor} key=${selectedRequest.id} request=${selectedRequest} />
            `
          : html`
              <div class="detail">
                <${EmptyState}
                  title=${Object.keys(armed).length ? "Waiting for a request" : "Nothing is armed"}
                >
                  An armed session's requests stop here before they reach the provider. You can read, edit,
                  forward or reject each one. A request that times out is rejected, never sent.
                <//>
              </div>
            `
      }
    </div>
  `;
}

// Components for loading, empty and error states.

import { html } from "../html.js";
import { Icon } from "./icon.js";
import { MessageText } from "./text.js";

/**
 * Render the `result` of `useApi`: its error, a loading indicator, or `children(result.data)`.
 *
 * If `entityName` is set, null data renders a not-found message for that entity.
 */
export function QueryResult({ result, entityName, children }) {
  if (result.error)
    return html`
      <${Callout} tone="red" role="alert"><${MessageText} text=${result.error} /><//>
    `;
  if (result.data === undefined)
    return html`
      <div class="loading" role="status" aria-label="Loading" />
    `;
  if (result.data === null && entityName)
    return html`
      <${EmptyState} title="There is no such ${entityName}">It may have been pruned.<//>
    `;
  return children(result.data);
}

/** Render `children` in a box with the color and icon of `tone`. */
export const Callout = ({ tone = "neutral", role, children }) => html`
  <div class="callout tone-${tone}" role=${role}>
    <${Icon} name=${{ red: "alert", yellow: "alert", green: "check" }[tone] ?? "info"} />
    <div>${children}</div>
  </div>
`;

/** Render `text`, which explains why a view has no data. */
export const UnavailableMessage = ({ text }) => html`
  <${Callout}><${MessageText} text=${text} /><//>
`;

/** Render a centered `title` and an optional description (`children`) in place of missing content. */
export const EmptyState = ({ title, children }) => html`
  <div class="empty">
    <strong>${title}</strong>
    ${
      children &&
      html`
        <p>${children}</p>
      `
    }
  </div>
`;

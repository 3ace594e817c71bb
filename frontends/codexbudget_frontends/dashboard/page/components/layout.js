// Layout components.

import { html } from "../html.js";

/** Render a section with a `title`, and optionally a `subtitle` and `controls`. */
export const Section = ({ title, subtitle, controls, children }) => html`
  <section class="section" aria-label=${title}>
    <header>
      <h2>${title}</h2>
      ${
        subtitle &&
        html`
          <span class="dim">${subtitle}</span>
        `
      }
      ${
        controls &&
        html`
          <div class="controls">${controls}</div>
        `
      }
    </header>
    ${children}
  </section>
`;

/**
 * Render `rows` under `headings`. The first column is text and takes the spare width; the others are numeric.
 */
export const Table = ({ headings, rows }) => html`
  <table class="table">
    <thead>
      <tr>
        ${headings.map(
          (heading) => html`
            <th scope="col">${heading}</th>
          `,
        )}
      </tr>
    </thead>
    <tbody>
      ${rows.map(
        (cells) => html`
          <tr>
            ${cells.map(
              (cell) => html`
                <td>${cell}</td>
              `,
            )}
          </tr>
        `,
      )}
    </tbody>
  </table>
`;

/** Render `entries`, each `[name, value]`, omitting those with a falsy value. */
export const DescriptionList = ({ entries }) => html`
  <dl class="description-list">
    ${entries
      .filter(([, value]) => value)
      .map(
        ([name, value]) => html`
          <dt>${name}</dt>
          <dd>${value}</dd>
        `,
      )}
  </dl>
`;

/**
 * Render the rightmost column: a fixed header above a scrollable body.
 *
 * The body is remounted, which resets its scroll position and state, whenever `resetKey` changes.
 */
export const DetailPane = ({ label, title, metadata, actions, tabs, children, resetKey }) => html`
  <section class="detail" aria-label=${label}>
    <header>
      <div class="detail-title">
        <h1>${title}</h1>
        <div class="controls">${actions}</div>
      </div>
      <div class="metadata">${metadata}</div>
      ${tabs}
    </header>
    <div class="detail-body" tabindex="0" key=${resetKey}>${children}</div>
  </section>
`;

// Rendering of recorded text. The text is untrusted, so it never becomes a link, an image or markup.

import { useState } from "preact/hooks";
import { escapeControlCharacters, formatInteger } from "../format.js";
import { html } from "../html.js";

/**
 * Render the first `initialLength` characters of `text`, with a button that shows more.
 *
 * Laying out megabytes of text at once would freeze the page.
 */
function TruncatedText({ text, initialLength, children }) {
  const [limit, setLimit] = useState(initialLength);
  const remainingLength = text.length - limit;
  return html`
    ${children(escapeControlCharacters(text.slice(0, limit)))}
    ${
      remainingLength > 0 &&
      html`
        <button class="show-more" onClick=${() => setLimit(Math.max(limit * 4, 50_000))}>
          Show more (${formatInteger(remainingLength)} characters remaining)
        </button>
      `
    }
  `;
}

/** Render `text` as preformatted text, truncated at first to `initialLength` characters. */
export const CodeBlock = ({ text, initialLength = 1_500 }) => html`
  <${TruncatedText} text=${text} initialLength=${initialLength}>
    ${(displayText) => html`
      <pre class="code">${displayText}</pre>
    `}
  <//>
`;

/** Render `text` with Markdown headings, bullets, bold and code styled. All other syntax stays literal. */
export const MarkdownText = ({ text, initialLength = 3_000 }) => html`
  <${TruncatedText} text=${text} initialLength=${initialLength}>
    ${(displayText) => html`
      <div class="prose">${renderBlocks(displayText)}</div>
    `}
  <//>
`;

/** Render the message `text` inline, with the commands in backticks styled as code. */
export const MessageText = ({ text }) => renderInline(escapeControlCharacters(text));

/** Split `text` into fenced code blocks and paragraphs, and render each. */
function renderBlocks(text) {
  return text.split(/^```[\w+-]*\r?$/m).map((segment, index) => {
    if (index % 2)
      return html`
        <pre class="code">${segment.replace(/^\n|\n$/g, "")}</pre>
      `;
    return segment
      .split(/\n{2,}/)
      .filter((paragraph) => paragraph.trim())
      .map(
        (paragraph) => html`
          <p>
            ${paragraph
              .replace(/^\n|\n$/g, "")
              .split("\n")
              .map(renderLine)}
          </p>
        `,
      );
  });
}

function renderLine(text) {
  const [marker, isHeading, isBullet] = text.match(/^(?:(#{1,6})|([-*])) /) ?? [""];
  const lineClass = isHeading ? "heading" : isBullet ? "bullet" : "";
  return html`
    <span class="line ${lineClass}">${renderInline(text.slice(marker.length))}</span>
  `;
}

/** Render the code spans and bold spans in `text`. */
function renderInline(text) {
  return text.split(/(`[^`]+`|(?<!\S)\*\*[^*]+\*\*)/).map((segment, index) => {
    if (index % 2 === 0) return segment;
    return segment[0] === "`"
      ? html`
          <code>${segment.slice(1, -1)}</code>
        `
      : html`
          <b>${segment.slice(2, -2)}</b>
        `;
  });
}

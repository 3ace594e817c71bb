// The raw body and headers of a request or response, without credentials.

import { useMemo } from "preact/hooks";
import { useApi } from "../../api.js";
import { copyToClipboard, getSelectedOption, SegmentedControl } from "../../components/controls.js";
import { Callout, QueryResult } from "../../components/feedback.js";
import { Icon } from "../../components/icon.js";
import { JsonTree, parseJsonContainer } from "../../components/json-tree.js";
import { DescriptionList, Section } from "../../components/layout.js";
import { CodeBlock } from "../../components/text.js";
import { escapeControlCharacters, formatBytes, pluralize } from "../../format.js";
import { html } from "../../html.js";

const FORMAT_OPTIONS = { tree: "Tree", text: "Text" };
const VERSION_OPTIONS = { sent: "As sent", original: "Before the edit" };

/** Fetch and render the raw message of `turn`. `direction` is `request` or `response`. */
export const RawMessage = ({ turn, direction }) => html`
  <${QueryResult} result=${useApi(direction, { turn }, { isImmutable: true })}>
    ${(message) => html`
      <${MessageViewer} message=${message} direction=${direction} />
    `}
  <//>
`;

/**
 * Parse `body` as one JSON container or as a stream of JSON events. Return null if it is empty or neither.
 */
function parseBody(body) {
  const parseEvents = () =>
    body
      .split("\n")
      .map((line) => parseJsonContainer(line.replace(/^data:/, "")))
      .filter(Boolean);
  const parsedBody = parseJsonContainer(body) ?? parseEvents();
  return Object.keys(parsedBody).length ? parsedBody : null;
}

function downloadText(text, fileName) {
  const link = Object.assign(document.createElement("a"), {
    download: fileName,
    href: URL.createObjectURL(new Blob([text])),
  });
  link.click();
  URL.revokeObjectURL(link.href);
}

function MessageViewer({ message, direction }) {
  const isEdited = message.original != null;
  const body =
    isEdited && getSelectedOption("copy", VERSION_OPTIONS) === "original" ? message.original : message.body;
  const parsedBody = useMemo(() => parseBody(body), [body]);
  const sizeBytes = useMemo(() => new Blob([body]).size, [body]);
  const eventCountText = Array.isArray(parsedBody) ? `, ${pluralize(parsedBody.length, "event")}` : "";
  const controls = html`
    ${
      isEdited &&
      html`
        <${SegmentedControl} name="copy" label="Version" options=${VERSION_OPTIONS} />
      `
    }
    ${
      parsedBody &&
      html`
        <${SegmentedControl} name="form" label="Format" options=${FORMAT_OPTIONS} />
      `
    }
    <button
      class="icon-button"
      aria-label="Copy the body"
      title="Copy"
      onClick=${() => copyToClipboard(body, `the ${direction}`)}
    >
      <${Icon} name="copy" />
    </button>
    <button
      class="icon-button"
      aria-label="Download the body"
      title="Download"
      onClick=${() => downloadText(body, `${direction}.txt`)}
    >
      <${Icon} name="download" />
    </button>
  `;
  return html`
    ${
      isEdited &&
      html`
        <${Callout}>You edited this request while it was held. Both versions are kept.<//>
      `
    }
    <${Section} title="Body" subtitle=${formatBytes(sizeBytes) + eventCountText} controls=${controls}>
      ${
        parsedBody && getSelectedOption("form", FORMAT_OPTIONS) === "tree"
          ? html`
              <div class="code"><${JsonTree} value=${parsedBody} /></div>
            `
          : html`
              <${CodeBlock} text=${body} initialLength=${20_000} />
            `
      }
    <//>
    <${HeadersSection} headers=${message.headers} />
  `;
}

/** Render `headers` as a description list, or nothing if there are none. */
export const HeadersSection = ({ headers }) =>
  Object.keys(headers).length > 0 &&
  html`
    <${Section} title="Headers" subtitle="Without credentials">
      <div class="code">
        <${DescriptionList}
          entries=${Object.entries(headers).map((header) => header.map(escapeControlCharacters))}
        />
      </div>
    <//>
  `;

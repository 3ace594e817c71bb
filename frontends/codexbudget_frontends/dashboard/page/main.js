// The entry point that renders the application.

import { render } from "preact";
import { html } from "./html.js";
import { AppShell } from "./views/shell.js";

document.body.replaceChildren();
render(
  html`
    <${AppShell} />
  `,
  document.body,
);

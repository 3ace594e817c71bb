// The dialog that lists the keyboard shortcuts.

import { Icon } from "../components/icon.js";
import { html } from "../html.js";

const SHORTCUT_GROUPS = {
  Anywhere: [
    ["O S T I", "Overview, sessions, tokens, intercept"],
    ["/", "Search"],
    ["t", "Light or dark"],
    ["?", "This help"],
  ],
  Navigation: [
    ["j k ↓ ↑", "Next or previous"],
    ["l → Enter", "Into the next column"],
    ["h ← Esc", "Back a column"],
    ["g G", "First or last"],
    ["1 – 7", "Choose a tab"],
    ["d", "Focus the detail, to scroll it"],
  ],
  "In a session": [
    ["e E", "Next or previous error"],
    ["a A", "… subagent"],
    ["m M", "… MCP call"],
    ["u U", "… use of a skill"],
  ],
  Actions: [
    ["s", "Star the selected item"],
    ["c", "Copy the resume command"],
    ["i", "Arm or disarm intercept"],
    ["f", "Filter sessions by title"],
  ],
};

/** Render the keyboard help dialog. The caller opens it through `dialogRef`. */
export const HelpDialog = ({ dialogRef }) => html`
  <dialog
    class="help"
    ref=${dialogRef}
    aria-label="Keyboard help"
    onClick=${(event) => event.target === dialogRef.current && dialogRef.current.close()}
  >
    <div>
      <header>
        <h1>Keys</h1>
        <button class="icon-button" aria-label="Close" onClick=${() => dialogRef.current.close()}>
          <${Icon} name="close" />
        </button>
      </header>
      ${Object.entries(SHORTCUT_GROUPS).map(
        ([groupName, shortcuts]) => html`
          <section>
            <h2>${groupName}</h2>
            <dl>
              ${shortcuts.map(
                ([keys, description]) => html`
                  <dt>
                    ${keys.split(" ").map((key) =>
                      key === "–"
                        ? key
                        : html`
                            <kbd>${key}</kbd>
                          `,
                    )}
                  </dt>
                  <dd>${description}</dd>
                `,
              )}
            </dl>
          </section>
        `,
      )}
    </div>
  </dialog>
`;

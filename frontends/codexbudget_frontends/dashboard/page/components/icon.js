// Inline SVG icons.

import { html } from "../html.js";

const CLOUD_PATH = "M7 15a3.5 3.5 0 0 1-.4-7A5.5 5.5 0 0 1 17.2 7.5 3.8 3.8 0 0 1 17 15";
const ICON_PATHS = {
  sunny:
    "M12 8a4 4 0 1 0 0 8 4 4 0 0 0 0-8M12 2.5v2M12 19.5v2M2.5 12h2M19.5 12h2M5.3 5.3l1.4 1.4M17.3 17.3l1.4 1.4M5.3 18.7l1.4-1.4M17.3 6.7l1.4-1.4",
  fair: "M10 20a3 3 0 0 1-.3-6 4.5 4.5 0 0 1 8.6-.5A3.3 3.3 0 0 1 18 20zM5.5 12A4 4 0 0 1 12 7.5M9 2.5v1M2.5 9h1M4 4l.8.8",
  cloudy: "M7 18a3.5 3.5 0 0 1-.4-7 5.5 5.5 0 0 1 10.6-.5A3.8 3.8 0 0 1 17 18z",
  rainy: `${CLOUD_PATH}zM8.5 18.5l-1 2.5M12.5 18.5l-1 2.5M16.5 18.5l-1 2.5`,
  stormy: `${CLOUD_PATH}M13 11l-3 5h4l-3 5.5`,
  moon: "M20 14.5A8.5 8.5 0 1 1 9.5 4 6.8 6.8 0 0 0 20 14.5z",
  star: "M12 3.5l2.6 5.5 5.9.8-4.3 4.2 1 6-5.2-2.9L6.8 20l1-6-4.3-4.2 5.9-.8z",
  search: "M10.5 4a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13M15.5 15.5L20 20",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  check: "M5 12.5l4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6L6 18",
  alert: "M12 4l9 16H3zM12 10v4.5M12 17.4v.1",
  info: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18M12 11v5.5M12 7.7v.1",
  help: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18M9.5 9.5a2.5 2.5 0 1 1 3.8 2.1c-.9.5-1.3 1-1.3 2M12 16.8v.1",
  pause: "M9 5v14M15 5v14",
  chevron: "M9.5 6l6 6-6 6",
  download: "M12 4v11M7.5 11l4.5 4.5 4.5-4.5M5 20h14",
  prompt: "M12 4a3.5 3.5 0 1 0 0 7 3.5 3.5 0 0 0 0-7M5 20a7 6 0 0 1 14 0",
  thinking: "M9.5 20.5h5M9 17c0-3-3-3.5-3-7.5a6 6 0 0 1 12 0c0 4-3 4.5-3 7.5z",
  text: "M4 5h16v11H10l-4 4v-4H4z",
  tool_call: "M5 7l5 5-5 5M13 17h6",
};

/** Render the decorative icon `name`, which is a key of `ICON_PATHS`. */
export const Icon = ({ name }) => html`
  <svg class="icon icon-${name}" viewBox="0 0 24 24" aria-hidden="true"><path d=${ICON_PATHS[name]} /></svg>
`;

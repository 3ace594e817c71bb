// The binding of htm templates to preact.

import htm from "htm";
import { h } from "preact";

/** The template tag for markup. Interpolated values become text or props, and are never parsed as HTML. */
export const html = htm.bind(h);

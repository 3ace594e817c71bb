// The table of views, and lazy loading of their modules.
//
// The overview loads with the page. The other views load on demand, or after `PRELOAD_DELAY_MS`.

import { useLayoutEffect } from "preact/hooks";
import { connectionStore, waitUntilConnected } from "../connection.js";
import { createStore } from "../store.js";
import { OverviewView } from "./overview/page.js";

const PRELOAD_DELAY_MS = 600;

/** Each view's display `name`, its shortcut `key` and the function that imports its component. */
export const VIEWS = {
  overview: { name: "Overview", key: "O" },
  sessions: {
    name: "Sessions",
    key: "S",
    importComponent: async () => (await import("./sessions/page.js")).SessionsView,
  },
  tokens: { name: "Tokens", key: "T", importComponent: async () => (await import("./tokens.js")).TokensView },
  intercept: {
    name: "Intercept",
    key: "I",
    importComponent: async () => (await import("./intercept/page.js")).InterceptView,
  },
  search: { name: "Search", importComponent: async () => (await import("./search.js")).SearchView },
};

const componentStore = createStore({ overview: OverviewView });

let hasBeenOffline = false;
connectionStore.subscribe((state) => (hasBeenOffline ||= state === "offline"));

async function loadView(view) {
  if (componentStore.value[view]) return;
  const Component = await VIEWS[view].importComponent();
  componentStore.set({ ...componentStore.value, [view]: Component });
}

/**
 * Reload the page after reconnecting if `error` may be due to an outage, and otherwise rethrow it.
 *
 * A browser never retries a failed module fetch. The reload keeps the selection, which is stored in the URL.
 */
async function reloadAfterOutage(error) {
  if (!hasBeenOffline) throw error;
  await waitUntilConnected();
  location.reload();
}

/** Return the component of `view`, or undefined while its module loads. */
export function useViewComponent(view) {
  useLayoutEffect(() => void loadView(view).catch(reloadAfterOutage), [view]);
  return componentStore.useValue()[view];
}

setTimeout(() => Promise.allSettled(Object.keys(VIEWS).map(loadView)), PRELOAD_DELAY_MS);

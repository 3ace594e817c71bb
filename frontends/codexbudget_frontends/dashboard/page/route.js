// Hash routing. Every selection is stored in the URL fragment, as `#/view?name=value`.

import { createStore } from "./store.js";

function parseFragment() {
  const [, view, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { ...Object.fromEntries(new URLSearchParams(query)), view: view || "overview" };
}

/** The current route: the fragment's query parameters, and `view`. */
export const routeStore = createStore(parseFragment());
addEventListener("hashchange", () => routeStore.set(parseFragment()));

/**
 * Return `params` as a query string with a leading `?`, omitting null and undefined values.
 *
 * An empty string is a value: it selects the sessions with no project, or the turns with no session.
 */
export function buildQueryString(params) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value != null)).toString();
  return query && `?${query}`;
}

/** Return the URL fragment of `view` with `params`. */
export const buildViewHref = (view, params = {}) => `#/${view}${buildQueryString(params)}`;

/** Return the current URL fragment with `paramUpdates` applied. A null value removes a parameter. */
export function buildUpdatedHref(paramUpdates) {
  const { view, ...params } = routeStore.value;
  // The `prompt` parameter applies only to the turn or session in which it was selected.
  const clearedParams = "turn" in paramUpdates ? { prompt: null } : {};
  return buildViewHref(view, { ...params, ...clearedParams, ...paramUpdates });
}

/** Return the URL fragment that selects `turn` in `session`. */
export const buildTurnHref = (session, turn, extraParams = {}) =>
  buildViewHref("sessions", { session, turn, ...extraParams });

/** Navigate to `href`. With `replace`, overwrite the current history entry instead of adding one. */
export function navigateTo(href, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", href);
  routeStore.set(parseFragment());
}

/** Apply `paramUpdates` to the current route without adding a history entry. */
export const updateRouteParams = (paramUpdates) =>
  navigateTo(buildUpdatedHref(paramUpdates), { replace: true });

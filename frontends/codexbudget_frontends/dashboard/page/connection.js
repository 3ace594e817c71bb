// The WebSocket connection on which the hub sends change notifications.

import { getAccessKey, verifyHubIdentity } from "./login.js";
import { buildQueryString } from "./route.js";
import { createStore } from "./store.js";

const RECONNECT_DELAY_MS = 1000;

/** The connection state: `connecting`, `live`, `offline` or `logged-out`. */
export const connectionStore = createStore("connecting");
/** A counter that increments whenever fetched data may have become stale. */
export const invalidationStore = createStore(0);
/** The armed sessions and the held requests. */
export const interceptStore = createStore({ armed: {}, held: [] });
/** The status of the hub's transcript import process. */
export const importStatusStore = createStore({ is_running: false, problem: null });

/** Notify every `useApi` hook that its data may be stale. */
export const invalidateQueries = () => invalidationStore.set(invalidationStore.value + 1);

/** Verify the hub's identity and open the WebSocket. Retry later if the hub is unreachable. */
export async function connectToHub() {
  try {
    if (await verifyHubIdentity()) return openSocket();
    connectionStore.set("logged-out");
    // A login in another tab stores a new access key, which logs this tab in too.
    addEventListener("storage", connectToHub, { once: true });
  } catch {
    scheduleReconnect();
  }
}

function scheduleReconnect() {
  connectionStore.set("offline");
  setTimeout(connectToHub, RECONNECT_DELAY_MS);
}

/** Open the WebSocket and copy each message into the stores. The hub must already be verified. */
export function openSocket() {
  const socket = new WebSocket(
    `ws://${location.host}/api/changes${buildQueryString({ key: getAccessKey() })}`,
  );
  let revision;
  socket.onclose = scheduleReconnect;
  socket.onmessage = ({ data }) => {
    const state = JSON.parse(data);
    interceptStore.set(state.intercepts);
    importStatusStore.set(state.importing);
    if (state.revision !== revision) invalidateQueries();
    revision = state.revision;
    connectionStore.set("live");
  };
}

/** Resolve when a verified hub is connected, so that the access key is sent to no other server. */
export function waitUntilConnected() {
  return new Promise((resolve) => {
    if (connectionStore.value === "live") return resolve();
    const unsubscribe = connectionStore.subscribe((state) => {
      if (state !== "live") return;
      unsubscribe();
      resolve();
    });
  });
}

// Observable stores for state that components share.

import { useLayoutEffect, useState } from "preact/hooks";

/**
 * Create a store that holds one value, starting with `initialValue`.
 *
 * `set(value)` notifies the subscribers if the value differs. `subscribe(listener)` returns a function that
 * unsubscribes. The hook `useValue()` returns the value and rerenders its component on each change.
 */
export function createStore(initialValue) {
  const listeners = new Set();
  const store = {
    value: initialValue,
    set(value) {
      if (Object.is(value, store.value)) return;
      store.value = value;
      for (const listener of [...listeners]) listener(value);
    },
    subscribe(listener) {
      listeners.add(listener);
      return () => listeners.delete(listener);
    },
    useValue() {
      const [, rerender] = useState(store.value);
      useLayoutEffect(() => store.subscribe(rerender), []);
      return store.value;
    },
  };
  return store;
}

/** The current time in Unix seconds, updated every second for countdowns and relative times. */
export const clockStore = createStore(Date.now() / 1000);
setInterval(() => clockStore.set(Date.now() / 1000), 1000);

/** The current toast message as `{text, isError}`, or null. */
export const toastStore = createStore(null);

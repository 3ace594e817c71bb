// Keyboard shortcuts.

import { useLayoutEffect, useRef } from "preact/hooks";

const isFormField = (target) => target.matches("input, textarea, select");
/** Return whether the browser handles the key on the focused control or in a scrollable pane. */
const hasNativeAction = ({ key, target }) =>
  (key === "Enter" && target.matches("button, summary, a:not([aria-current])")) ||
  (key.startsWith("Arrow") && target.closest(".detail, .page, .tabs"));

/** Call `bindings[event.key]` for each key that is pressed outside a form field or a dialog. */
export function useShortcuts(bindings) {
  const bindingsRef = useRef(bindings);
  bindingsRef.current = bindings;
  useLayoutEffect(() => {
    function handleKeyDown(event) {
      if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
      if (isFormField(event.target) || hasNativeAction(event) || document.querySelector("dialog[open]"))
        return;
      const handler = bindingsRef.current[event.key];
      if (!handler) return;
      event.preventDefault();
      handler();
    }
    addEventListener("keydown", handleKeyDown);
    return () => removeEventListener("keydown", handleKeyDown);
  }, []);
}

/**
 * Return the item at `offset` from the one that satisfies `isSelected`, clamped to the ends of `items`.
 *
 * If no item is selected, return the first.
 */
export function getItemAtOffset(items, isSelected, offset) {
  const selectedIndex = items.findIndex(isSelected);
  return items[selectedIndex < 0 ? 0 : Math.max(0, Math.min(items.length - 1, selectedIndex + offset))];
}

/** Bind `j` and `k` to move the focus through the links that match `selector`. */
export function useLinkNavigation(selector) {
  const moveFocus = (offset) =>
    getItemAtOffset(
      [...document.querySelectorAll(selector)],
      (link) => link === document.activeElement,
      offset,
    )?.focus();
  useShortcuts({ j: () => moveFocus(1), k: () => moveFocus(-1) });
}

// The application frame: navigation, connection status, banner and toasts.

import { useEffect, useErrorBoundary, useRef } from "preact/hooks";
import { SearchField } from "../components/controls.js";
import { Callout, EmptyState } from "../components/feedback.js";
import { Icon } from "../components/icon.js";
import { MessageText } from "../components/text.js";
import { connectionStore, importStatusStore, interceptStore } from "../connection.js";
import { html } from "../html.js";
import { useShortcuts } from "../keyboard.js";
import { buildViewHref, navigateTo, routeStore, updateRouteParams } from "../route.js";
import { toastStore } from "../store.js";
import { themeStore, toggleTheme } from "../theme.js";
import { HelpDialog } from "./help.js";
import { useViewComponent, VIEWS } from "./registry.js";

const NAVIGATION_VIEWS = Object.entries(VIEWS).filter(([, { key }]) => key);
const CONNECTION_LABELS = {
  connecting: "Connecting",
  live: "Live",
  offline: "Reconnecting",
  "logged-out": "Logged out",
};
const TOAST_DURATION_MS = 4000;

/** Render the top bar and the view that the current route selects. */
export function AppShell() {
  const route = routeStore.useValue();
  const view = Object.hasOwn(VIEWS, route.view) ? route.view : "overview";
  const { name } = VIEWS[view];
  const ViewComponent = useViewComponent(view);
  const heldCount = interceptStore.useValue().held.length;
  const helpDialogRef = useRef(null);
  const showHelp = () => helpDialogRef.current.showModal();
  useEffect(() => {
    document.title = `${heldCount ? `(${heldCount} held) ` : ""}${name} · ccxray`;
  }, [name, heldCount]);
  useShortcuts({
    ...Object.fromEntries(
      NAVIGATION_VIEWS.map(([targetView, { key }]) => [key, () => navigateTo(buildViewHref(targetView))]),
    ),
    "/": () => document.getElementById("search").select(),
    "?": showHelp,
    t: toggleTheme,
  });
  const submitSearch = (query) =>
    routeStore.value.view === "search"
      ? updateRouteParams({ q: query })
      : navigateTo(buildViewHref("search", { q: query }));
  const nextTheme = themeStore.useValue() === "dark" ? "light" : "dark";
  return html`
    <header class="top-bar">
      <a class="brand" href=${buildViewHref("overview")} tabindex="-1">
        <img src=${new URL("../icon.svg", import.meta.url)} alt="" />
        ccxray
      </a>
      <nav aria-label="Pages">
        ${NAVIGATION_VIEWS.map(
          ([targetView, { name: label }]) => html`
            <a href=${buildViewHref(targetView)} aria-current=${targetView === view ? "page" : null}>
              ${label}${
                targetView === "intercept" &&
                html`
                  <${InterceptBadge} />
                `
              }
            </a>
          `,
        )}
      </nav>
      <${SearchField}
        id="search"
        label="Search prompts, replies and tools"
        value=${view === "search" ? (route.q ?? "") : ""}
        onChange=${submitSearch}
      />
      <${ConnectionStatus} />
      <button
        class="icon-button"
        aria-label="Use the ${nextTheme} theme"
        title="Theme (t)"
        onClick=${toggleTheme}
      >
        <${Icon} name=${nextTheme === "dark" ? "moon" : "sunny"} />
      </button>
      <button class="icon-button" aria-label="Keyboard help" title="Keys (?)" onClick=${showHelp}>
        <${Icon} name="help" />
      </button>
    </header>
    <${StatusBanner} />
    <main>
      <${ErrorBoundary} route=${route}>
        ${
          ViewComponent
            ? html`
                <${ViewComponent} route=${route} />
              `
            : html`
                <div class="loading" />
              `
        }
      <//>
    </main>
    <${HelpDialog} dialogRef=${helpDialogRef} />
    <${Toast} />
  `;
}

/** Contain a view's rendering error, so that navigation still works. A `route` change clears the error. */
function ErrorBoundary({ route, children }) {
  const [error, resetError] = useErrorBoundary(console.error);
  useEffect(() => void (error && resetError()), [route]);
  return error
    ? html`
        <${EmptyState} title="This view failed to render">Please report it: ${String(error)}<//>
      `
    : children;
}

function InterceptBadge() {
  const { armed, held } = interceptStore.useValue();
  if (held.length)
    return html`
      <span class="badge">
        ${held.length}
        <span class="visually-hidden">held</span>
      </span>
    `;
  return (
    Object.keys(armed).length > 0 &&
    html`
      <span class="chip tone-yellow">armed</span>
    `
  );
}

function ConnectionStatus() {
  const state = connectionStore.useValue();
  const isImporting = importStatusStore.useValue().is_running && state === "live";
  return html`
    <span class="connection" data-state=${state} role="status">
      ${isImporting ? "Importing" : CONNECTION_LABELS[state]}
    </span>
  `;
}

function StatusBanner() {
  const state = connectionStore.useValue();
  const { problem: importError } = importStatusStore.useValue();
  const message = {
    offline:
      "The hub is not responding, so this data may be stale. Reconnecting; `ccxray open` starts a hub.",
    "logged-out": "This page is logged out. Run `ccxray open` to log in.",
    live: importError,
  }[state];
  return (
    message &&
    html`
      <div class="banner">
        <${Callout} tone="yellow" role="alert"><${MessageText} text=${message} /><//>
      </div>
    `
  );
}

function Toast() {
  const toast = toastStore.useValue();
  useEffect(() => {
    const timer = setTimeout(
      () => toastStore.set(null),
      toast?.isError ? 3 * TOAST_DURATION_MS : TOAST_DURATION_MS,
    );
    return () => clearTimeout(timer);
  }, [toast]);
  return html`
    <div class="toast" aria-live="polite">
      ${
        toast &&
        html`
          <${Callout} tone=${toast.isError ? "red" : "green"}><${MessageText} text=${toast.text} /><//>
        `
      }
    </div>
  `;
}

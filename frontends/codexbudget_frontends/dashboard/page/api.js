// The JSON API client, and hooks that refetch a response whenever it may be stale.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { connectionStore, invalidateQueries, invalidationStore, waitUntilConnected } from "./connection.js";
import { getAccessKey } from "./login.js";
import { buildQueryString } from "./route.js";
import { createStore, toastStore } from "./store.js";

const MAX_CACHED_RESPONSES = 40;
const MIN_REFETCH_DELAY_MS = 150;
const MAX_REFETCH_DELAY_MS = 2000;
/** The refetch delay grows by this multiple of a query's duration, as the hub also relays agent traffic. */
const REFETCH_DELAY_FACTOR = 5;

const responseCache = new Map();
/** The number of commands that this page has executed successfully. */
const mutationCountStore = createStore(0);

/** Fetch `/api/${url}` and return its JSON body. Throw the server's message for an error status. */
async function fetchJson(url, options) {
  const response = await fetch(`/api/${url}`, {
    ...options,
    headers: { authorization: `Bearer ${getAccessKey()}`, "content-type": "application/json" },
  });
  if (response.ok) return response.json();
  const isJson = response.headers.get("content-type")?.includes("json");
  throw new Error(isJson ? (await response.json()).error : await response.text());
}

/**
 * Send `body` to the POST route `path`, and show a toast if that fails.
 *
 * @returns {Promise<boolean>} Whether the command succeeded.
 */
export async function postCommand(path, body) {
  try {
    if (connectionStore.value !== "live")
      throw new Error("The page is not connected to the hub, so nothing was changed.");
    await fetchJson(path, { method: "POST", body: JSON.stringify(body) });
    mutationCountStore.set(mutationCountStore.value + 1);
    invalidateQueries();
    return true;
  } catch (error) {
    toastStore.set({ text: error.message, isError: true });
    return false;
  }
}

/** Fetch and concatenate up to `pageCount` pages, continuing from `previousResult` unless it is null. */
async function fetchPages(path, params, pageCount, previousResult, signal) {
  let data = previousResult?.data ?? (await fetchJson(path + buildQueryString(params), { signal }));
  for (let page = previousResult?.pageCount ?? 1; page < pageCount && data.next != null; page++) {
    const nextPage = await fetchJson(path + buildQueryString({ ...params, after: data.next }), { signal });
    data = { items: data.items.concat(nextPage.items), next: nextPage.next };
  }
  return data;
}

/** Store `data` under `url`, and evict the oldest entry if the cache is full. */
function cacheResponse(url, data) {
  responseCache.delete(url);
  responseCache.set(url, data);
  if (responseCache.size > MAX_CACHED_RESPONSES) responseCache.delete(responseCache.keys().next().value);
}

/**
 * Fetch a GET route, and refetch it whenever the history changes or the user executes a command.
 *
 * @param {string | null} path The route below `/api/`. With null, nothing is fetched.
 * @param {object} [params] The query parameters.
 * @param {object} [options]
 * @param {string | null} [options.version] If set, a history change triggers a refetch only when this value
 *   changes. Null means that the version is not known yet.
 * @param {number} [options.pollIntervalSeconds] The polling interval, for data that depends on the time.
 * @param {boolean} [options.isImmutable] Whether the response never changes, so that it is fetched only once.
 * @param {number} [options.pageCount] The number of pages to fetch.
 * @returns {{data?: any, error?: string}} `data` is undefined until the first response arrives.
 */
export function useApi(path, params = {}, { version, pollIntervalSeconds, isImmutable, pageCount = 1 } = {}) {
  const url = path && path + buildQueryString(params);
  const [result, setResult] = useState({});
  const refetchRef = useRef(null);
  const versions = useRef({}).current;
  versions.latest = version;

  useLayoutEffect(() => {
    const abortController = new AbortController();
    let previousResult = result.url === url && result.pageCount < pageCount ? result : null;
    let isFetching = false;
    let isStale = false;
    async function refetch() {
      isStale = true;
      if (isFetching || !path) return;
      isFetching = true;
      while (isStale && !abortController.signal.aborted) {
        await waitUntilConnected();
        isStale = false;
        versions.requested = versions.latest;
        const startedAt = performance.now();
        try {
          const data = await fetchPages(path, params, pageCount, previousResult, abortController.signal);
          previousResult = null;
          // Immutable responses are not cached: a raw body can be megabytes, and a held one is not redacted.
          if (!isImmutable) cacheResponse(url, data);
          setResult({ url, data, pageCount });
        } catch (error) {
          // A `TypeError` is a network failure. The banner reports it, and the loop retries after
          // reconnecting.
          if (error instanceof TypeError) isStale = true;
          else if (!abortController.signal.aborted) setResult({ url, error: error.message });
        }
        const delayMs = Math.min(
          MAX_REFETCH_DELAY_MS,
          MIN_REFETCH_DELAY_MS + (performance.now() - startedAt) * REFETCH_DELAY_FACTOR,
        );
        await new Promise((resolve) => setTimeout(resolve, delayMs));
        await waitUntilVisible();
      }
      isFetching = false;
    }
    refetchRef.current = refetch;
    refetch();
    return () => abortController.abort();
  }, [url, pageCount]);

  useEffect(() => {
    if (versions.requested != null && versions.requested !== version) refetchRef.current();
  }, [version]);
  useLayoutEffect(
    () => (isImmutable ? undefined : mutationCountStore.subscribe(() => refetchRef.current())),
    [],
  );
  useLayoutEffect(() => {
    // A response that was fetched before `version` was known may belong to an older version.
    const mayBeStale = () => versions.latest === undefined || versions.latest !== versions.requested;
    return invalidationStore.subscribe(() => !isImmutable && mayBeStale() && refetchRef.current());
  }, []);
  useEffect(() => {
    if (!pollIntervalSeconds) return;
    const timer = setInterval(() => refetchRef.current(), pollIntervalSeconds * 1000);
    return () => clearInterval(timer);
  }, [pollIntervalSeconds]);

  return result.url === url ? result : { data: responseCache.get(url) };
}

/** Fetch a paginated route as `useApi` does. The result's `loadNextPage()` appends one more page. */
export function usePagedApi(path, params, options = {}) {
  const url = path + buildQueryString(params);
  const [requestedPages, setRequestedPages] = useState({});
  const pageCount = requestedPages.url === url ? requestedPages.pageCount : 1;
  const result = useApi(path, params, { ...options, pageCount });
  function loadNextPage() {
    if (result.pageCount === pageCount && result.data.next != null)
      setRequestedPages({ url, pageCount: pageCount + 1 });
  }
  return { ...result, loadNextPage };
}

function waitUntilVisible() {
  if (!document.hidden) return;
  return new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

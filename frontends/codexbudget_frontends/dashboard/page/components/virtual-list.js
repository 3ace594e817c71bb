// A virtualized list of links.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { html } from "../html.js";

const OVERSCAN_ROW_COUNT = 6;

/**
 * Render a list of fixed-height links, creating elements only for the rows near the viewport.
 *
 * @param {object} props
 * @param {string} props.label The accessible name.
 * @param {any[]} props.items The items, in display order.
 * @param {number} props.rowHeight The height of each row in pixels.
 * @param {number} props.selectedIndex The index of the selected item, or -1.
 * @param {(item: any) => {key: string, href: string, content: any}} props.renderRow Builds one row.
 * @param {() => void} [props.onNearEnd] Called when the last row is rendered.
 * @param {boolean} [props.shouldFollowEnd] Whether to start at the end, and stay there as items are appended.
 */
export function VirtualLinkList({
  label,
  items,
  rowHeight,
  selectedIndex,
  renderRow,
  onNearEnd,
  shouldFollowEnd,
}) {
  const containerRef = useRef(null);
  const isAtEndRef = useRef(shouldFollowEnd);
  const [viewport, setViewport] = useState({
    top: shouldFollowEnd ? Math.max(0, items.length * rowHeight - innerHeight) : 0,
    height: innerHeight,
  });

  function measureViewport() {
    const { scrollTop, clientHeight, scrollHeight } = containerRef.current;
    isAtEndRef.current = shouldFollowEnd && scrollTop + clientHeight >= scrollHeight - rowHeight / 2;
    const [top, height] = [scrollTop, clientHeight || innerHeight];
    setViewport((previous) =>
      previous.top === top && previous.height === height ? previous : { top, height },
    );
  }

  useLayoutEffect(() => {
    const observer = new ResizeObserver(measureViewport);
    observer.observe(containerRef.current);
    return () => observer.disconnect();
  }, []);

  useLayoutEffect(() => {
    if (!isAtEndRef.current || selectedIndex >= 0) return;
    containerRef.current.scrollTop = containerRef.current.scrollHeight;
    measureViewport();
  }, [items.length]);

  const selectedKey = selectedIndex < 0 ? null : renderRow(items[selectedIndex]).key;
  useLayoutEffect(() => {
    if (selectedIndex < 0) return;
    const { scrollTop, clientHeight } = containerRef.current;
    const top = selectedIndex * rowHeight;
    const nearestScrollTop = Math.min(top, Math.max(scrollTop, top + rowHeight - clientHeight));
    const shouldCenter = Math.abs(nearestScrollTop - scrollTop) > 2 * rowHeight;
    containerRef.current.scrollTop = shouldCenter ? top - (clientHeight - rowHeight) / 2 : nearestScrollTop;
    measureViewport();
    if (document.activeElement.closest(".list")) {
      containerRef.current.querySelector("[aria-current]").focus({ preventScroll: true });
    }
  }, [selectedKey]);

  const startIndex = Math.max(0, Math.floor(viewport.top / rowHeight) - OVERSCAN_ROW_COUNT);
  const endIndex = Math.min(
    items.length,
    Math.ceil((viewport.top + viewport.height) / rowHeight) + OVERSCAN_ROW_COUNT,
  );
  useEffect(() => {
    if (endIndex === items.length) onNearEnd?.();
  }, [endIndex, items.length]);

  const renderedIndexes = new Set(
    Array.from({ length: Math.max(0, endIndex - startIndex) }, (_, offset) => startIndex + offset),
  );
  // Always render the selected row, so that it keeps the focus when it scrolls out of view.
  if (selectedIndex >= 0) renderedIndexes.add(selectedIndex);
  const tabStopIndex = selectedIndex < 0 ? startIndex : selectedIndex;
  return html`
    <div class="list" ref=${containerRef} onScroll=${measureViewport}>
      <ul aria-label=${label} style=${{ height: `${items.length * rowHeight}px` }}>
        ${[...renderedIndexes]
          .sort((a, b) => a - b)
          .map((index) => {
            const { key, href, content } = renderRow(items[index]);
            const rowStyle = { top: `${index * rowHeight}px`, height: `${rowHeight}px` };
            return html`
              <li key=${key} style=${rowStyle} aria-posinset=${index + 1} aria-setsize=${items.length}>
                <a
                  href=${href}
                  tabindex=${index === tabStopIndex ? 0 : -1}
                  aria-current=${index === selectedIndex ? "true" : null}
                >
                  ${content}
                </a>
              </li>
            `;
          })}
      </ul>
    </div>
  `;
}

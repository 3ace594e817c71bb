// A stacked bar chart, rendered with uPlot.

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import { html } from "../html.js";
import { themeStore } from "../theme.js";
import { ColorSwatch } from "./indicators.js";

const MAX_BAR_COUNT = 120;
const INTEGER_TICK_INCREMENTS = [
  1, 2, 3, 5, 7, 10, 14, 20, 30, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 1e5, 1e6,
];

/** Return the computed value of the CSS variable `color` on `element`, as a canvas cannot read CSS. */
function resolveColor(element, color) {
  element.style.color = `var(--${color})`;
  const computedColor = getComputedStyle(element).color;
  element.style.color = "";
  return computedColor;
}

/** Return the cumulative sums of `series`, largest first, so that each is painted over the previous. */
function computeStackedValues(series) {
  let cumulativeValues = series[0].values.map(() => 0);
  return series
    .map(
      ({ values }) =>
        (cumulativeValues = values.map((value, index) => cumulativeValues[index] + (value ?? 0))),
    )
    .reverse();
}

function buildPlotOptions(element, propsRef, onHover) {
  const { series, height } = propsRef.current;
  const pointCount = series[0].values.length;
  const font = `12px ${getComputedStyle(element).fontFamily}`;
  const axisDefaults = { font, stroke: resolveColor(element, "text-dim"), ticks: { show: false } };
  const paths =
    pointCount > MAX_BAR_COUNT ? uPlot.paths.stepped({ align: 1 }) : uPlot.paths.bars({ size: [0.72, 44] });
  return {
    width: element.clientWidth,
    height,
    padding: [10, 14, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false } },
    scales: {
      x: { time: false, range: [-0.5, pointCount - 0.5] },
      y: { range: (_plot, _min, max) => [0, max * 1.05 || 1] },
    },
    axes: [
      {
        ...axisDefaults,
        size: 28,
        space: 76,
        incrs: INTEGER_TICK_INCREMENTS,
        grid: { show: false },
        values: (_plot, indexes) => indexes.map((index) => propsRef.current.formatXLabel(index)),
      },
      {
        ...axisDefaults,
        size: 52,
        space: 40,
        grid: { stroke: resolveColor(element, "line"), width: 1 },
        values: (_plot, values) => values.map((value) => propsRef.current.formatYLabel(value)),
      },
    ],
    series: [
      {},
      ...series.toReversed().map(({ color }) => ({
        fill: resolveColor(element, color),
        width: 0,
        paths,
        points: { show: false },
      })),
    ],
    hooks: {
      setCursor: [
        ({ cursor }) => onHover(cursor.idx == null ? null : { index: cursor.idx, left: cursor.left }),
      ],
    },
  };
}

/**
 * Render a stacked chart with a tooltip. Above `MAX_BAR_COUNT` points, it uses steps instead of bars.
 *
 * @param {object} props
 * @param {string} props.label The accessible name.
 * @param {number} props.height The height in pixels.
 * @param {{name: string, color: string, values: (number | null)[]}[]} props.series The series, bottom first.
 * @param {(index: number) => string} props.formatXLabel Formats a position on the x axis.
 * @param {(value: number) => string} props.formatYLabel Formats a tick of the y axis.
 * @param {(series: object, index: number) => string} props.formatValue Formats one value for the tooltip.
 * @param {(index: number) => void} [props.onSelect] Called with the index of a clicked point.
 */
export function StackedChart(props) {
  const { label, series, formatXLabel, formatValue, onSelect } = props;
  const containerRef = useRef(null);
  const propsRef = useRef(props);
  propsRef.current = props;
  const [hover, setHover] = useState(null);

  useLayoutEffect(() => {
    const element = containerRef.current;
    const indexes = series[0].values.map((_, index) => index);
    const plot = new uPlot(
      buildPlotOptions(element, propsRef, setHover),
      [indexes, ...computeStackedValues(series)],
      element,
    );
    const observer = new ResizeObserver(() => {
      if (element.clientWidth !== plot.width)
        plot.setSize({ width: element.clientWidth, height: plot.height });
    });
    observer.observe(element);
    return () => {
      observer.disconnect();
      plot.destroy();
      setHover(null);
    };
  }, [series, themeStore.useValue()]);

  const isInRightHalf = hover && hover.left > containerRef.current.clientWidth / 2;
  return html`
    <div class="chart ${onSelect ? "clickable" : ""}" onClick=${() => hover && onSelect?.(hover.index)}>
      <div ref=${containerRef} role="img" aria-label=${label} style=${{ height: `${props.height}px` }} />
      ${
        hover &&
        html`
          <div class="tooltip ${isInRightHalf ? "flipped" : ""}" style=${{ left: `${hover.left + 52}px` }}>
            <strong>${formatXLabel(hover.index)}</strong>
            ${series
              .toReversed()
              .filter(({ values }) => values[hover.index])
              .map(
                (seriesItem) => html`
                  <div>
                    <${ColorSwatch} color=${seriesItem.color} />
                    <span>${seriesItem.name}</span>
                    <b>${formatValue(seriesItem, hover.index)}</b>
                  </div>
                `,
              )}
          </div>
        `
      }
    </div>
  `;
}

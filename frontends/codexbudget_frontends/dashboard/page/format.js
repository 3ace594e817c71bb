// Formatting of numbers, times and names for display. An unknown value is a dash, never zero.

/** The text that represents a null or undefined value. */
export const UNKNOWN_TEXT = "—";

/** Wrap `format` so that it returns `UNKNOWN_TEXT` for a null or undefined value. */
const withUnknownFallback =
  (format) =>
  (value, ...extraArguments) =>
    value == null ? UNKNOWN_TEXT : format(value, ...extraArguments);
const createNumberFormatter = (options) =>
  withUnknownFallback(new Intl.NumberFormat("en-US", options).format);
const createDateFormatter = (options) => {
  const { format } = new Intl.DateTimeFormat(undefined, options);
  return withUnknownFallback((timestamp) => format(timestamp * 1000));
};

/** Format a number as an integer with thousands separators, such as `12,345`. */
export const formatInteger = createNumberFormatter({ maximumFractionDigits: 0 });
/** Format a number with three significant digits, such as `12.3K`. */
export const formatCompact = createNumberFormatter({ notation: "compact", maximumSignificantDigits: 3 });
/** Format a fraction as a percentage, such as `42%`. */
export const formatPercent = createNumberFormatter({ style: "percent" });
/** Format a dollar amount with two decimals. */
export const formatDollars = createNumberFormatter({ style: "currency", currency: "USD" });
/** Format a dollar amount for a chart axis, with up to four decimals. */
export const formatAxisDollars = createNumberFormatter({
  style: "currency",
  currency: "USD",
  maximumFractionDigits: 4,
  trailingZeroDisplay: "stripIfInteger",
});
/** Format Unix seconds as a local 24-hour time. */
export const formatTimeOfDay = createDateFormatter({
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
});
/** Format Unix seconds as a local month, day and time. */
export const formatDateTime = createDateFormatter({
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
});

const formatPreciseDollars = createNumberFormatter({
  style: "currency",
  currency: "USD",
  minimumFractionDigits: 4,
});

/** Format `cost` with four decimals, because the API's `cost.text` rounds a sub-cent turn to zero. */
export function formatPreciseCost(cost) {
  if (cost?.usd == null) return UNKNOWN_TEXT;
  const amount = cost.usd > 0 && cost.usd < 0.00005 ? "<$0.0001" : formatPreciseDollars(cost.usd);
  return cost.is_estimate ? `~${amount}` : amount;
}

/** Format a byte count in B, kB or MB. */
export const formatBytes = withUnknownFallback((byteCount) => {
  if (byteCount < 1000) return `${byteCount} B`;
  return byteCount < 1e6 ? `${(byteCount / 1e3).toFixed(1)} kB` : `${(byteCount / 1e6).toFixed(1)} MB`;
});

/** Format seconds with at most two units, such as `2 h 5 min`. */
export const formatDuration = withUnknownFallback((exactSeconds) => {
  const seconds = Math.max(0, Math.round(exactSeconds));
  const [days, hours, minutes] = [seconds / 86400, (seconds / 3600) % 24, (seconds / 60) % 60].map(
    Math.floor,
  );
  if (days) return hours ? `${days} d ${hours} h` : `${days} d`;
  if (hours) return minutes ? `${hours} h ${minutes} min` : `${hours} h`;
  return minutes ? `${minutes} min` : `${seconds} s`;
});

/** Format seconds with sub-second precision below 100 seconds, such as `350 ms` or `4.2 s`. */
export const formatPreciseDuration = withUnknownFallback((seconds) => {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 100 ? `${seconds.toFixed(1)} s` : formatDuration(seconds);
});

/** Format the remaining seconds as `m:ss`, or as `formatDuration` does from one hour up. */
export const formatCountdown = withUnknownFallback((exactSeconds) => {
  const seconds = Math.max(0, Math.floor(exactSeconds));
  return seconds >= 3600
    ? formatDuration(seconds)
    : `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
});

/** Format the time from `timestamp` to `now`, both in Unix seconds, such as `5 min ago`. */
export const formatRelativeTime = withUnknownFallback((timestamp, now) =>
  now - timestamp < 60
    ? "just now"
    : `${formatDuration(now - timestamp)
        .split(" ", 2)
        .join(" ")} ago`,
);

/**
 * Format the token sum `totals[field]`.
 *
 * The result is `UNKNOWN_TEXT` if no turn reported usage, and ends in `+` if only some turns did.
 */
export function formatTokenTotal(totals, field = "total_tokens") {
  if (!totals.turns_without_usage) return formatCompact(totals[field]);
  return totals.turns_without_usage === totals.turns ? UNKNOWN_TEXT : `${formatCompact(totals[field])}+`;
}

/** Format `count` followed by `noun`, which is pluralized unless `count` is 1. */
export const pluralize = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
/** Return `text` with its first character in upper case. */
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);
/** Return the last component of the project directory `path`, or "No project". */
export const formatProjectName = (path) =>
  path ? (path.split("/").findLast(Boolean) ?? path) : "No project";

const toHex = (number, digitCount) => number.toString(16).padStart(digitCount, "0");

/** Replace the control characters and bidirectional overrides in `text` with visible escapes. */
export const escapeControlCharacters = (text) =>
  String(text ?? "").replace(
    /\r(?!\n)|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (character) => {
      const charCode = character.charCodeAt(0);
      return charCode < 0x100 ? `\\x${toHex(charCode, 2)}` : `\\u${toHex(charCode, 4)}`;
    },
  );

/** Return a session's escaped title, or a fallback built from its agent and start time. */
export function formatSessionTitle({ title, id, agent, first_at }) {
  if (title) return escapeControlCharacters(title);
  if (id === "") return "Turns with no session";
  return `${capitalize(agent ?? "agent")} session${first_at ? `, ${formatDateTime(first_at)}` : ""}`;
}

/** Return the first string value in a tool call's JSON `argumentsText`, which may be truncated. */
export function summarizeArguments(argumentsText) {
  const value = argumentsText?.match(/"?\w+"?\s*:\s*"((?:[^"\\]|\\.)*)/)?.[1];
  return escapeControlCharacters(
    (value ?? argumentsText ?? "").replace(/\\[nt]/g, " ").replace(/\\(["\\/])/g, "$1"),
  );
}

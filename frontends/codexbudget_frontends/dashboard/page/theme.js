// Selection of the light or dark theme.

import { createStore } from "./store.js";

const STORAGE_KEY = "ccxray-theme";
const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");
const getSystemTheme = () => (darkModeQuery.matches ? "dark" : "light");

/** The active theme, `light` or `dark`. It follows the system unless the user has overridden it. */
export const themeStore = createStore(null);

function applyTheme() {
  const themeName = localStorage.getItem(STORAGE_KEY) ?? getSystemTheme();
  document.documentElement.dataset.theme = themeName;
  themeStore.set(themeName);
}

/** Switch to the other theme, and store the choice if it differs from the system's. */
export function toggleTheme() {
  const nextTheme = themeStore.value === "dark" ? "light" : "dark";
  if (nextTheme === getSystemTheme()) localStorage.removeItem(STORAGE_KEY);
  else localStorage.setItem(STORAGE_KEY, nextTheme);
  applyTheme();
}

darkModeQuery.addEventListener("change", applyTheme);
applyTheme();

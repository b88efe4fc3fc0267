/** Light or dark: the system's choice, until the reader makes their own. */
import { signal } from "@preact/signals";

const THEME_ITEM = "coppice-theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

export const theme = signal("");

function apply(): void {
  const name = localStorage.getItem(THEME_ITEM) ?? (systemIsDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = name;
  theme.value = name;
}

export function toggleTheme(): void {
  localStorage.setItem(THEME_ITEM, theme.value === "dark" ? "light" : "dark");
  apply();
}

/** A variable of theme.css, for what CSS does not draw. */
export function themeValue(name: string): string {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

systemIsDark.addEventListener("change", apply);
apply();

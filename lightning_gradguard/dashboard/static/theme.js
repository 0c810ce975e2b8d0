// Follows TensorBoard's theme, which shows only as a class on the page around this frame.

export function followTheme(onChange) {
  const host = window.parent.document.body;
  const apply = () => {
    document.documentElement.dataset.theme = host.classList.contains("dark-mode") ? "dark" : "light";
    onChange();
  };
  new MutationObserver(apply).observe(host, { attributeFilter: ["class"] });
  apply();
}

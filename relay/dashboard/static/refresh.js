// Keeps a live page current. Everything works without it.
const SECONDS = 4;

function inUse(main) {
  const selecting = !getSelection().isCollapsed;
  const typed = [...main.querySelectorAll("input")].some((input) => input.value !== input.defaultValue);
  const chosen = [...main.querySelectorAll("option:checked")].some((option) => option.index && !option.defaultSelected);
  return selecting || typed || chosen || main.querySelector("select:focus, :focus-visible, :active");
}

async function refresh() {
  const started = Date.now();
  const main = document.querySelector("main[data-live]");
  if (main && !document.hidden && !inUse(main)) {
    let fresh = null;
    try {
      const options = { headers: { "X-Refresh": "1" }, redirect: "error", signal: AbortSignal.timeout(15000) };
      const response = await fetch(location.href, options);
      fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
      if (fresh && !inUse(main) && !wouldMoveUnderPointer(main, fresh)) main.replaceWith(fresh);
    } catch {
      // Shown below.
    }
    document.getElementById("stale").hidden = fresh !== null;
  }
  document.getElementById("held").hidden = !(main && main.isConnected && inUse(main));
  // A slow database is asked less often.
  setTimeout(refresh, Math.min(Math.max(SECONDS * 1000, 10 * (Date.now() - started)), 25000));
}

// A button must not turn into another row's just before the click.
function wouldMoveUnderPointer(main, fresh) {
  const targets = (root) => [...root.querySelectorAll("form")].map((form) => form.getAttribute("action")).join();
  return main.querySelector(".actions:hover") && targets(main) !== targets(fresh);
}

setTimeout(refresh, SECONDS * 1000);

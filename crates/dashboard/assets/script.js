// Every page works without this script. It updates the overview, and prevents a second submission.
"use strict";

const POLL_INTERVAL_MS = 2000;

async function updateLiveRegions() {
  // A poll never opens a closed store, whose lock would prevent its service from starting.
  const response = await fetch("overview?poll=on", { signal: AbortSignal.timeout(10000) });
  if (response.status === 401) throw new Error("the session has ended");
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const selection = getSelection();
  for (const region of document.querySelectorAll("[data-live]")) {
    // Replacing a region would lose the keyboard focus or the selection in it.
    const isSelected = !selection.isCollapsed && selection.containsNode(region, true);
    if (!isSelected && !region.contains(document.activeElement)) {
      region.replaceChildren(...page.getElementById(region.id).childNodes);
    }
  }
}

async function pollOverview(toggle, status) {
  let isPaused = false;
  toggle.hidden = false;
  toggle.addEventListener("click", () => {
    isPaused = !isPaused;
    toggle.textContent = isPaused ? "Resume updates" : "Pause updates";
  });
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    if (isPaused || document.hidden) continue;
    try {
      await updateLiveRegions();
      status.textContent = "";
    } catch (error) {
      status.textContent = `These figures are stale (${error.message}). Retrying; reload if this persists.`;
    }
  }
}

const liveToggle = document.getElementById("live-toggle");
if (liveToggle) pollOverview(liveToggle, document.getElementById("live-status"));

addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.target.ariaBusy) event.preventDefault();
  event.target.ariaBusy = "true";
});

addEventListener("pageshow", () => {
  for (const form of document.forms) form.ariaBusy = null;
});

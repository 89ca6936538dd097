// Replaces the parts of the page that are marked `data-live`, for as long as the server expects news.
// Forms lie outside them, so nothing that is being typed is lost.
function wait(page) {
  const seconds = page.querySelector("script")?.dataset.seconds;
  // A timer stands still while a laptop sleeps, so none is longer than a minute.
  if (seconds) setTimeout(refresh, 1000 * Math.min(60, +seconds + 0.1));
}

async function refresh() {
  try {
    const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
    for (const fresh of page.querySelectorAll("[data-live]")) {
      const shown = document.getElementById(fresh.id);
      if (shown && shown.innerHTML !== fresh.innerHTML) shown.innerHTML = fresh.innerHTML;
    }
    if (page.querySelector("[data-live]")) return wait(page);
  } catch {
    // The server may be restarting.
  }
  setTimeout(refresh, 3000);
}
wait(document);

// While work is under way, replaces the parts of the page that are marked `data-live`.
// Forms lie outside them, so nothing that is being typed is lost.
async function refresh() {
  try {
    const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
    for (const fresh of page.querySelectorAll("[data-live]")) {
      const shown = document.getElementById(fresh.id);
      if (shown && shown.innerHTML !== fresh.innerHTML) shown.innerHTML = fresh.innerHTML;
    }
    if (page.querySelector("[data-live]") && !page.querySelector("script")) return;
  } catch {
    // The server may be restarting.
  }
  setTimeout(refresh, 3000);
}
setTimeout(refresh, 3000);

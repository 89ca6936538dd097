// Keeps the parts of the page that are marked `data-live` up to date.
// Forms lie outside them, so nothing that is being typed is lost.
const seconds = +document.currentScript.dataset.seconds;
const liveParts = (page) => [...page.querySelectorAll("[data-live]")];
const shape = (page) => liveParts(page).map((part) => part.id).join();

async function refresh() {
  try {
    const response = await fetch(location.href);
    if (response.status < 500) {
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      // It is another kind of page now, as when its submission has been hidden.
      if (shape(page) !== shape(document)) return location.reload();
      for (const fresh of liveParts(page)) {
        const shown = document.getElementById(fresh.id);
        if (shown.innerHTML !== fresh.innerHTML) shown.innerHTML = fresh.innerHTML;
      }
    }
  } catch {
    // The server may be restarting.
  }
  wait();
}

function wait() {
  setTimeout(() => (document.hidden ? wait() : refresh()), 1000 * seconds);
}
wait();

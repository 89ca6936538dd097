// Sends the held keys to the server once a frame, and draws what comes back.
const settings = JSON.parse(document.getElementById("settings").textContent);
const [levelBox, message] = ["level", "message"].map((id) => document.getElementById(id));
const ENDINGS = { completed: "completed the level", died: "died", timeout: "ran out of time" };
const held = new Set();
const tapped = new Set(); // since the last frame, so that no short press is lost
let session = null;
let running = false;
let busy = false;

function action() {
  const down = (code) => held.has(code) || tapped.has(code);
  const special = settings.actions.findIndex((name) => name.length === 1 && down(`Key${name}`));
  const move = 3 * (1 + down("ArrowRight") - down("ArrowLeft")) + 1 + down("ArrowUp") - down("ArrowDown");
  tapped.clear();
  return special < 0 ? move : special;
}

async function ask(path, query) {
  try {
    const response = await fetch(`${path}?${new URLSearchParams(query)}`, { method: "POST", headers: { "X-Play": "1" } });
    const state = await response.json();
    if (state.error) return pause(state.error);
    if (path === "start") [session, levelBox.value] = [state.session, state.level];
    if (state.session === session) show(state.views);
  } catch {
    pause("The server has stopped. Start it again, and reload this page.");
  }
}

function show(views) {
  document.querySelectorAll("figure").forEach((figure, index) => {
    const view = views[index];
    const [bytes, picture] = [atob(view.frame), new ImageData(64, 64)];
    picture.data.forEach((_, i) => (picture.data[i] = i % 4 === 3 ? 255 : bytes.charCodeAt(i - (i >> 2))));
    figure.querySelector("canvas").getContext("2d").putImageData(picture, 0, 0);
    figure.querySelector("span").textContent =
      `return ${view.return.toFixed(1)}, step ${view.steps}` + (view.outcome ? `, ${ENDINGS[view.outcome]}` : "");
  });
  if (views.every((view) => view.outcome)) {
    session = null;
    pause("Press R to play this level again, or N for a new one.");
  }
}

function pause(text) {
  running = false;
  message.textContent = text;
}

async function start(level) {
  session = null;
  document.activeElement.blur();
  pause("Press an arrow key to begin.");
  await ask("start", { level });
}

document.onkeydown = (event) => {
  if (event.target === levelBox || event.ctrlKey || event.metaKey || event.altKey) return;
  const command = { KeyR: () => start(levelBox.value), KeyN: () => start(""), KeyP: () => pause("Paused.") }[event.code];
  if (command) return command();
  if (!/^(Arrow.*|Key[DAWSQE])$/.test(event.code)) return;
  event.preventDefault();
  held.add(event.code);
  if (!event.repeat) tapped.add(event.code);
  if (session) [running, message.textContent] = [true, "P pauses."];
};
document.onkeyup = (event) => held.delete(event.code);
window.onblur = () => {
  held.clear();
  if (running) pause("Paused.");
};
document.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  start(levelBox.value);
};
document.getElementById("new").onclick = () => start("");
setInterval(async () => {
  if (!running || busy) return;
  busy = true;
  await ask("step", { session, action: action() });
  busy = false;
}, 1000 / settings.fps);
start(settings.level ?? "");

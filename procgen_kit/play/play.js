// Sends the held keys to the server once a frame, and draws what comes back.
const settings = JSON.parse(document.getElementById("settings").textContent);
const [levelBox, message] = ["level", "message"].map((id) => document.getElementById(id));
const ENDINGS = { completed: "completed the level", died: "died", timeout: "ran out of time" };
const held = new Set();
const tapped = new Set(); // since the last frame, so that no short press is lost
let session = null;
let currentLevel = ""; // the one that is being played
let running = false;
let busy = false;

function action() {
  const down = (code) => held.has(code) || tapped.has(code);
  const special = Object.keys(settings.special).find((key) => down(`Key${key}`));
  const move = 3 * (1 + down("ArrowRight") - down("ArrowLeft")) + 1 + down("ArrowUp") - down("ArrowDown");
  tapped.clear();
  return special ? settings.special[special] : move;
}

async function ask(path, query) {
  try {
    const response = await fetch(`${path}?${new URLSearchParams(query)}`, { method: "POST", headers: { "X-Play": "1" } });
    const state = await response.json();
    if (state.error) return pause(state.error);
    if (path === "start") {
      session = state.session;
      currentLevel = state.level;
      levelBox.value = currentLevel;
    }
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

function resume() {
  if (!session) return;
  running = true;
  message.textContent = "P pauses.";
}

async function start(chosen) {
  session = null;
  held.clear();
  tapped.clear();
  document.activeElement.blur();
  pause("Press an arrow key to begin.");
  await ask("start", { level: chosen });
}

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target === levelBox) {
    // Up and down would count the number on. They leave the box instead, and play the level that is shown.
    if (!["ArrowUp", "ArrowDown"].includes(event.code)) return;
    levelBox.value = currentLevel;
    levelBox.blur();
  }
  const command = {
    KeyR: () => start(levelBox.value),
    KeyN: () => start(""),
    KeyP: () => session && (running ? pause("Paused. P goes on.") : resume()),
  }[event.code];
  if (command) return void (event.repeat || command());
  if (!event.code.startsWith("Arrow") && !(event.code.replace("Key", "") in settings.special)) return;
  event.preventDefault();
  if (!session) return;
  held.add(event.code);
  if (!event.repeat) tapped.add(event.code);
  resume();
};
document.onkeyup = (event) => held.delete(event.code);
levelBox.onfocus = () => running && pause("Paused. Enter starts the level in the box.");
window.onblur = () => {
  held.clear();
  if (running) pause("Paused. P goes on.");
};
document.querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  if (levelBox.validity.badInput) pause("A level is a whole number.");
  else start(levelBox.value);
};
document.getElementById("new").onclick = () => start("");
setInterval(async () => {
  if (!running || busy) return;
  busy = true;
  await ask("step", { session, action: action() });
  busy = false;
}, 1000 / settings.fps);
start(settings.level ?? "");

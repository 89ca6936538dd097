// The replays and the sortable table of the `inspect` page.
const data = JSON.parse(document.getElementById("data").textContent);
const [scrubber, playButton, overlay] = ["scrubber", "play", "overlay"].map((id) => document.getElementById(id));
const panels = [...document.querySelectorAll(".panel")];
const ENDINGS = { completed: "completed", died: "died", timeout: "timed out" };
let replays, steps, timer; // each agent's chosen replay, and the steps that the scrubber stops at

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function picture(source) {
  return source && Object.assign(new Image(), { src: source, onload: draw });
}

function choose(index) {
  replays = data.replays[index].map((each) => ({ ...each, frames: picture(each.frames), heat: picture(each.heat) }));
  // While both episodes last, the shorter has the more frames, and the longer waits for its next one.
  steps = [...new Set(replays.flatMap((replay) => replay.steps))].sort((a, b) => a - b);
  Object.assign(scrubber, { max: steps.length - 1, value: 0 });
  for (const button of document.querySelectorAll("#choices button")) {
    button.setAttribute("aria-pressed", button.dataset.replay === index);
  }
  overlay.disabled = !replays.some((replay) => replay.heat);
  replays.forEach((replay, agent) => drawTimeLine(panels[agent], replay));
  draw();
}

function drawTimeLine(panel, replay) {
  const all = [0, ...replay.values, ...replay.returns];
  const [low, high] = [Math.min, Math.max].map((pick) => all.reduce((a, b) => pick(a, b)));
  const y = (value) => 84 - (80 * (value - low)) / (high - low || 1);
  const curve = (kind, values) => `<polyline class="${kind}" points="${values.map((v, t) => [t, y(v)]).join(" ")}"/>`;
  const marks = (kind, times, top) => `<path class="${kind}" d="${times.map((t) => `M${t} ${top}V100`).join("")}"/>`;
  const svg = panel.querySelector("svg");
  const last = replay.steps.at(-1); // each episode has the whole width, however short it is
  svg.setAttribute("viewBox", `${-last / 100} 0 ${1.02 * last || 1} 100`);
  svg.innerHTML =
    marks("surprise", replay.surprises, 0) +
    marks("reward", replay.rewards.flatMap((reward, t) => (reward ? [t] : [])), 88) +
    curve("return", replay.returns) +
    curve("value", replay.values) +
    marks("now", [0], 0);
  svg.onclick = (event) => {
    const time = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse()).x;
    seek(steps.findLastIndex((step) => step <= time + 0.5));
  };
  panel.querySelector(".remark").textContent = [
    `The curves run from ${low.toFixed(1)} to ${high.toFixed(1)}.`,
    replay.steps.length < replay.values.length ? `To keep the page small, ${replay.steps.length} of the frames are shown.` : "",
    replay.clipping ? `Training cut rewards off at ${replay.clipping.toFixed(2)}, so the value expects no larger one.` : "",
    replay.frames && !replay.heat ? "This model gives no gradient for the overlay." : "",
  ].join(" ");
}

function drawFrame(canvas, replay, place) {
  canvas.hidden = !replay.frames;
  if (!replay.frames) return;
  const [height, width] = replay.size;
  const context = Object.assign(canvas, { width, height }).getContext("2d");
  const paste = (sheet) => {
    const [w, h] = [sheet.width / data.columns, sheet.height / Math.ceil(replay.steps.length / data.columns)];
    if (w) context.drawImage(sheet, (place % data.columns) * w, Math.floor(place / data.columns) * h, w, h, 0, 0, width, height);
  };
  if (overlay.checked && replay.heat) {
    paste(replay.heat);
    Object.assign(context, { globalCompositeOperation: "multiply", fillStyle: "#ff50e0" }).fillRect(0, 0, width, height);
    Object.assign(context, { globalCompositeOperation: "lighter", globalAlpha: 0.5 });
  }
  paste(replay.frames);
}

function draw() {
  replays.forEach((replay, agent) => {
    const panel = panels[agent];
    const place = Math.max(0, replay.steps.findLastIndex((step) => step <= steps[scrubber.value]));
    const [t, count] = [replay.steps[place], replay.values.length];
    if (!count) return;
    drawFrame(panel.querySelector("canvas"), replay, place);
    const earned = replay.rewards.slice(0, t + 1).reduce((sum, reward) => sum + reward);
    panel.querySelector(".where").textContent =
      `Step ${t + 1} of ${count}, ${earned.toFixed(1)} earned` + (t + 1 === count ? `: ${ENDINGS[replay.ending]}` : "");
    const bars = replay.chances[place].map((chance, action) => {
      const cells = [data.actions[agent][action], `${Math.round(100 * chance)}%`].map((text) => element("span", "", text));
      const bar = element("div", action === replay.actions[place] ? "taken" : "", ...cells);
      bar.style.setProperty("--share", `${100 * chance}%`);
      return bar;
    });
    panel.querySelector(".chances").replaceChildren(...bars);
    const figures = [
      ["value", `value ${replay.values[t].toFixed(2)}`],
      ["return", `return that followed ${replay.returns[t].toFixed(2)}`],
      ["reward", `reward ${replay.rewards[t]}`],
      ...(replay.surprises.includes(t) ? [["surprise", "surprise"]] : []),
    ];
    panel.querySelector(".figures").replaceChildren(...figures.map(([kind, text]) => element("span", kind, element("i", "dot"), text)));
    panel.querySelector("svg .now").setAttribute("transform", `translate(${t})`);
  });
}

function seek(place) {
  scrubber.value = place;
  draw();
}

function play(on) {
  clearInterval(timer);
  const atEnd = () => scrubber.value === scrubber.max;
  if (on && atEnd()) seek(0);
  timer = on && setInterval(() => (atEnd() ? play(false) : seek(+scrubber.value + 1)), 1000 / 15);
  playButton.textContent = on ? "Pause" : "Play";
}

function sortBy(header) {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const each of header.parentNode.cells) each.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const body = document.querySelector("#episodes tbody");
  const key = (row) => row.cells[header.cellIndex].dataset.key;
  const order = (a, b) => (isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  body.append(...[...body.rows].sort((a, b) => sign * order(key(a), key(b))));
}

playButton.onclick = () => play(!timer);
scrubber.oninput = overlay.onchange = draw;
document.onkeydown = (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  // The space bar still presses a button that was reached with the keyboard.
  if (event.altKey || !(move || (event.key === " " && !event.target.matches("button, [type=checkbox]")))) return;
  event.preventDefault();
  play(!move && !timer);
  if (move) seek(+scrubber.value + move);
};
for (const button of document.querySelectorAll("[data-replay]")) {
  button.onclick = () => {
    choose(button.dataset.replay);
    if (button.closest("table")) document.getElementById("replays").scrollIntoView();
  };
}
// A control that was clicked gives up the focus, or the space bar would press it again.
document.addEventListener("click", (event) => {
  if (event.detail) setTimeout(() => document.activeElement.matches("button, [type=checkbox]") && document.activeElement.blur());
});
for (const header of document.querySelectorAll("#episodes th")) header.onclick = () => sortBy(header);
choose(document.querySelector("[data-replay]").dataset.replay);

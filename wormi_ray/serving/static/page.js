const FRAME_MILLISECONDS = 50, TEXT_MILLISECONDS = 600;
const $ = (id) => document.getElementById(id);

let agents = [];
let episode = null; // the agent, split and seed being watched, and each play of them
let playing = null;
let paused = false;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children); // strings stay text
  return made;
}

async function call(path, body, signal) {
  const headers = { "content-type": "application/json" };
  if ($("token").value) headers.authorization = `Bearer ${$("token").value}`;
  const answer = await fetch(`v1/${path}`, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  $("login").hidden = answer.status !== 401;
  if (answer.ok) return answer;
  const text = await answer.text();
  throw new Error(text.startsWith("{") ? JSON.parse(text).detail : text);
}

async function* lines(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const parts = (rest + chunk.value).split("\n");
    rest = parts.pop();
    yield* parts.map((part) => JSON.parse(part));
  }
}

function report(error) {
  if (error.name !== "AbortError") $("status").textContent = error.message;
}

async function listAgents() {
  agents = (await (await call("agents")).json()).agents;
  $("agent").replaceChildren(...agents.map(({ name }) => new Option(name, name)));
  listSplits();
  $("choice").hidden = false;
  $("status").textContent = "Choose an episode, and watch the agent play it.";
}

function listSplits() {
  $("split").replaceChildren(...agents[$("agent").selectedIndex].splits.map((name) => new Option(name)));
}

async function beginEpisode() {
  const path = `agents/${encodeURIComponent($("agent").value)}`;
  const agent = await (await call(path)).json();
  episode = { path, agent, split: $("split").value || null, seed: $("seed").valueAsNumber, plays: [] };
  $("library").replaceChildren(...Object.keys(agent.world_models).map(libraryRow));
  $("plays").replaceChildren();
  document.querySelector("main").hidden = false;
  await play();
}

function libraryRow(name) {
  const box = element("input", { type: "checkbox", checked: true, value: name, onchange: () => play().catch(report) });
  const label = element("th", {}, element("label", {}, box, ` ${name}`));
  return element("tr", {}, label, element("td"), element("td", {}, element("meter")), element("td"));
}

async function play() {
  playing?.stop.abort();
  const exclude = [...$("library").querySelectorAll("input:not(:checked)")].map((box) => box.value);
  const own = (playing = { exclude, steps: [], end: null, stop: new AbortController(), row: element("li") });
  episode.plays.push(own);
  $("plays").append(own.row);
  $("status").textContent = "Starting the game…";
  $("position").max = 0;
  pause(false);
  draw();
  try {
    const answer = await call(`${episode.path}/watch`, { split: episode.split, seed: episode.seed, exclude }, own.stop.signal);
    for await (const event of lines(answer)) {
      if (event.error) throw new Error(event.error);
      if ("won" in event) own.end = event;
      else own.steps.push(event);
      $("position").max = own.steps.length - 1;
      $("status").textContent = "";
      own.row.textContent = summary(own, "playing");
    }
  } finally {
    own.row.textContent = summary(own, "stopped");
  }
}

function summary({ exclude, steps, end }, unfinished) {
  const first = episode.plays[0].steps;
  const differs = (step, index) => first[index] && JSON.stringify(step.action) !== JSON.stringify(first[index].action);
  const parted = steps.findIndex(differs);
  const comparison = parted < 0 ? " The same actions as the first." : ` Parts from the first at step ${parted + 1}.`;
  // end.won is null if the episode had no success signal.
  const result = end ? ({ true: "won", false: "lost" }[end.won] ?? "ended") : unfinished;
  return (
    `${exclude.length ? `Without ${exclude.join(", ")}` : "All on"}: ${result}, ` +
    `${steps.length} steps, return ${(steps.at(-1)?.return ?? 0).toFixed(1)}.${steps === first || !steps.length ? "" : comparison}`
  );
}

function draw() {
  const shown = playing.steps.slice(0, $("position").valueAsNumber + 1), step = shown.at(-1);
  $("counter").value = `step ${shown.length} of ${playing.steps.length}`;
  $("pictures").hidden = !step?.frame;
  if (step?.frame) drawFrames(step);
  drawTranscript(step?.frame ? [] : shown);
  // The rest of a plan retrieves nothing anew.
  drawLibrary(shown.findLast((each) => each.world_models.length)?.world_models ?? []);
}

function drawFrames({ frame, imagined, ahead, action }) {
  $("real").src = `data:image/png;base64,${frame}`;
  $("action").textContent = JSON.stringify(action);
  $("imagined").parentElement.hidden = !imagined;
  if (imagined) $("imagined").src = `data:image/png;base64,${imagined}`;
  $("ahead").textContent = `${ahead} ${ahead === 1 ? "step" : "steps"} ahead`;
}

function drawTranscript(steps) {
  const rows = steps.map(({ observation, action }) => element("li", {}, observation, element("b", {}, `> ${action}`)));
  if (playing.end?.observation && steps.length === playing.steps.length) rows.push(element("li", {}, playing.end.observation));
  if (rows.length === $("transcript").children.length) return;
  $("transcript").replaceChildren(...rows);
  $("transcript").scrollTop = $("transcript").scrollHeight;
}

function drawLibrary(retrieved) {
  for (const row of $("library").rows) {
    const own = retrieved.find(({ name }) => name === row.querySelector("input").value);
    row.classList.toggle("retrieved", Boolean(own));
    row.cells[1].textContent = own?.distance.toFixed(2) ?? "";
    row.querySelector("meter").value = own?.attention ?? 0;
    row.cells[3].textContent = own ? `${Math.round(100 * own.attention)}%` : "";
  }
}

function pause(now) {
  paused = now;
  $("pause").textContent = paused ? "Resume" : "Pause";
}

function tick() {
  if (playing) {
    if (!paused && playing.drawn) $("position").stepUp();
    playing.drawn = playing.steps.length > 0;
    draw();
  }
  setTimeout(tick, episode?.agent.observes === "frames" ? FRAME_MILLISECONDS : TEXT_MILLISECONDS);
}

for (const [form, submit] of [["login", listAgents], ["choice", beginEpisode]]) {
  $(form).onsubmit = (event) => {
    event.preventDefault();
    submit().catch(report);
  };
}
$("agent").onchange = listSplits;
$("pause").onclick = () => pause(!paused);
$("position").oninput = () => {
  pause(true);
  draw();
};
listAgents().catch(report);
tick();

// Data reaches the document only as textContent, as numbers, and as the images that trajkit made.
"use strict";
const one = (query, root = document) => root.querySelector(query);
const all = (query, root = document) => [...root.querySelectorAll(query)];
const format = (value, digits = 6) => String(Number.isSafeInteger(value) ? value : +value.toPrecision(digits));
const brief = (value, digits) => (value && Math.abs(value) < 0.001 ? value.toExponential(1) : format(value, digits));
const lastUpTo = (steps, step) => steps.findLastIndex((each) => each <= step);

// Labels a plot's limits, and gives the function from a value to its height.
function scale(plot, values) {
  let low = Infinity, high = -Infinity;
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  const [top, bottom] = all("span", plot);
  if (low <= high) [top.textContent, bottom.textContent] = [high, low].map((value) => brief(value, 3));
  return (value) => (high > low ? (100 * (high / 2 - value / 2)) / (high / 2 - low / 2) : 50).toFixed(1);
}

// The table. It holds one page of rows at a time, since there may be 100,000.
const PAGE = 100;
const columns = JSON.parse(one("#columns").textContent);
const order = columns[0][1].map((_, row) => row);
const templateOf = (row) => document.getElementById(`row-${row}`);
let first = 0, opened = null;

function drawTable() {
  one("tbody").replaceChildren();
  for (const row of order.slice(first, first + PAGE)) {
    const line = one("tbody").insertRow();
    for (const [, values, labels] of columns) {
      const cell = line.insertCell(), value = values[row];
      if (value !== null) cell.textContent = labels ? labels[value] : format(value);
      if (labels) [cell.className, cell.title] = ["text", cell.textContent];
    }
    if (templateOf(row)) line.onclick = () => open(row, true);
    else line.title = "Left out: this episode is only in the table";
    line.className = row === opened ? "shown opened" : line.onclick ? "shown" : "";
  }
  const stop = Math.min(first + PAGE, order.length);
  one("#pages span").textContent = `${first + 1} to ${stop} of ${order.length}`;
  one("#pages").hidden = order.length <= PAGE;
  [one("#previous").disabled, one("#next").disabled] = [!first, stop === order.length];
}

all("th").forEach((head, index) => (head.onclick = () => {
  const values = columns[index][1], sign = head.ariaSort === "ascending" ? -1 : 1;
  all("th").forEach((each) => each.removeAttribute("aria-sort"));
  head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  order.sort((a, b) => (values[a] === null) - (values[b] === null) || sign * (values[a] - values[b]) || a - b);
  first = 0;
  drawTable();
}));
one("#previous").onclick = () => { first -= PAGE; drawTable(); };
one("#next").onclick = () => { first += PAGE; drawTable(); };

function drawOverview() {
  const returns = columns.find(([name]) => name === "return")?.[1] ?? [];
  one("#overview").hidden = returns.length < 2;
  const y = scale(one("#overview .plot"), returns);
  const dot = (row) => returns[row] == null ? "" : `M${Math.round((1000 * (row + 0.5)) / returns.length)} ${Math.round(y(returns[row]))}h0`;
  one("#overview .all").setAttribute("d", [...new Set(order.map(dot))].join(""));
  const parts = returns.length > 500 ? 100 : 0, size = returns.length / parts;  // so many dots hide a trend
  const means = Array.from({ length: parts }, (_, i) => {
    const own = returns.slice(i * size, (i + 1) * size).filter((value) => value !== null);
    return own.length ? `L${10 * i + 5} ${y(own.reduce((sum, value) => sum + value / own.length, 0))}` : "";
  });
  one("#overview .mean").setAttribute("d", means.join("").replace("L", "M"));
  one("#overview .shown").setAttribute("d", all("nav button").map((each) => dot(+each.dataset.row)).join(""));
}

// One episode. Gives the function that moves a chart to a position of the slider.
function drawChart(figure, [, field, labels, data, isDouble, hasGaps], steps, length, findings, seek) {
  const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
  const values = new (isDouble ? Float64Array : Float32Array)(bytes.buffer);
  const points = steps.filter((step) => step < length), svg = one("svg", figure);
  const series = (part, line) => values.subarray((part * labels.length + line) * points.length).subarray(0, points.length);
  const x = (step) => (length > 1 ? (1000 * Math.min(step, length - 1)) / (length - 1) : 500).toFixed(1);
  const y = scale(one(".plot", figure), values);
  const path = (kind, parts) => {
    const element = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
    element.setAttribute("class", kind);
    element.setAttribute("d", parts.join(""));
    return element;
  };
  labels.forEach((_, line) => {
    const [own, low, high] = [0, 1, 2].map((part) => series(part, line));
    const band = (step, i) => `M${x(step)} ${y(low[i])}H${x(points[i + 1] ?? step)}V${y(high[i])}H${x(step)}z`;
    path(`band line-${line}`, points.map((step, i) => (Number.isFinite(low[i] + high[i]) ? band(step, i) : "")));
    const isDrawn = (i) => Number.isFinite(own[i]);
    const at = (i) => `${x(points[i])} ${y(own[i])}`;
    path(`line-${line}`, points.map((_, i) => (isDrawn(i) ? (isDrawn(i - 1) ? "L" : "M") + at(i) : "")));
    path(`dots line-${line}`, points.map((_, i) => (isDrawn(i) && !isDrawn(i - 1) && !isDrawn(i + 1) ? `M${at(i)}h0` : "")));
    path("bad", points.map((step, i) => (isDrawn(i) || hasGaps ? "" : `M${x(step)} 92v8`)));
  });
  path("bad mark", findings.filter(([name]) => name === field).map(([, step]) => `M${x(step)} 0v100`));
  const cursor = path("cursor", []), readouts = all("output", figure);
  svg.onpointerdown = svg.onpointermove = (event) => {
    const box = svg.getBoundingClientRect();
    if (event.buttons) seek(Math.round(((event.clientX - box.left) / box.width) * (length - 1)));
  };
  return (position) => {
    cursor.setAttribute("d", `M${x(steps[position])} 0v100`);
    readouts.forEach((readout, line) => {
      const value = series(0, line)[position];
      readout.value = value === undefined || (hasGaps && Number.isNaN(value)) ? "–" : brief(value, 4);
    });
  };
}

let timer = null;
function play(isOn) {
  clearInterval(timer);
  const slider = one("#slider"), move = (to) => { slider.value = to; slider.oninput(); };
  if (isOn && slider.value === slider.max) move(0);
  timer = isOn ? setInterval(() => (slider.value === slider.max ? play(false) : move(+slider.value + 1)), one(".turn") ? 1000 : 50) : null;
  one("#play").textContent = isOn ? "Pause" : "Play";
}

function open(row, scrolls) {
  const episode = one("#episode");
  episode.replaceChildren(templateOf((opened = row)).content.cloneNode(true));
  const [start, length, steps, findings, cameras, charts, texts] = JSON.parse(one("script", episode).textContent);
  const slider = one("#slider"), turns = all(".turn"), nameOf = (step) => (step < length ? `step ${start + step}` : "final observation");
  const seek = (step) => { slider.value = Math.max(0, lastUpTo(steps, step)); slider.oninput(); };
  const movers = all(".chart").map((figure, i) => drawChart(figure, charts[i], steps, length, findings, seek));
  slider.oninput = () => {
    const position = +slider.value, step = steps[position];
    one("#step").value = nameOf(step);
    movers.forEach((move) => move(position));
    all(".camera").forEach((figure, i) => {
      const [, own, images] = cameras[i], index = lastUpTo(own, step);
      one("img", figure).src = images[index];
      one("output", figure).value = nameOf(own[index]);
    });
    all(".texts dd").forEach((cell, i) => (cell.textContent = texts[i][position] ?? "–"));
    turns.forEach((turn, i) => turn.classList.toggle("current", i === position));
    if (turns[position]) one(".transcript").scrollTop = turns[position].offsetTop;
  };
  slider.oninput();
  play(false);
  one("#play").onclick = () => play(!timer);
  all(".finding").forEach((button) => (button.onclick = () => seek(+button.dataset.step)));
  all("nav button").forEach((button) => button.setAttribute("aria-pressed", +button.dataset.row === row));
  drawTable();
  if (scrolls) one("h2").scrollIntoView({ block: "nearest" });
}

document.onkeydown = (event) => {
  const slider = one("#slider"), by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!slider || event.altKey || event.ctrlKey || event.metaKey) return;
  if (by) {
    slider.value = +slider.value + by * (event.shiftKey ? 10 : 1);
    slider.oninput();
  } else if (event.key === " " && event.target.tagName !== "BUTTON") play(!timer);
  else return;
  event.preventDefault();
};

all("nav button").forEach((button) => (button.onclick = () => open(+button.dataset.row)));
drawOverview();
drawTable();
one("nav button")?.click();

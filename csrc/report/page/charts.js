"use strict";
// Names reach the page only as text nodes, never as markup.

const plan = JSON.parse(document.getElementById("data").textContent);
const UNKNOWN = { name: "?", label: "?", colour: "#cccccc" };
const deviceOf = (stage) => plan.devices[stage.device] ?? UNKNOWN;
const nodes = plan.nodes.map(([name, module, stage, start, time, weights, memory, reason]) => (
  { name, module, stage: plan.stages[stage], start, time, weights, memory, why: plan.reasons[reason] }));

function fill(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    key.startsWith("on") ? element.addEventListener(key.slice(2), value) : element.setAttribute(key, value);
  }
  element.append(...children);
  return element;
}

const byId = (id) => document.getElementById(id);
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const most = (items, size) => items.reduce((best, item) => Math.max(best, size(item)), 0);
const clipped = (text, length) => (text.length > length ? text.slice(0, length - 1) + "\u2026" : text);

function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function seconds(time) {
  const [scale, unit] = time >= 1 ? [1, "s"] : time >= 1e-4 ? [1e3, "ms"] : time >= 1e-7 ? [1e6, "\u00b5s"] : [1e9, "ns"];
  return time ? `${Number((time * scale).toPrecision(3))} ${unit}` : "0";
}

function drawBars() {
  const largest = most(plan.devices, (device) => Math.max(device.peak, device.capacity));
  for (const device of plan.devices) {
    const parts = { weights: device.weights, activations: device.peak - device.weights - device.workspace,
                    workspace: device.workspace };
    const whole = device.capacity || largest || 1;
    const share = `${Math.round((100 * device.peak) / whole)}%`;
    byId("bars").append(
      html("span", {}, html("i", { class: "key", style: `background:${device.colour}` }), device.label),
      html("div", { class: device.capacity ? "bar" : "bar open" }, ...Object.entries(parts).map(([kind, size]) =>
        html("div", { class: kind, style: `width:${(100 * size) / whole}%`, title: `${kind} ${bytes(size)}` }))),
      html("span", {}, bytes(device.peak) + (device.capacity ? ` of ${bytes(whole)}, ${share}` : ", no limit")));
  }
}

/** Lists a stage's nodes on a click or on Enter. */
function choosable(stage, ...children) {
  const choose = () => showStage(stage);
  const onkeydown = (event) => event.key === "Enter" && choose();
  const title = svg("title", {}, `${stage.name} on ${deviceOf(stage).name}, ${seconds(stage.time)}\n${stage.modules}`);
  return svg("g", { class: "stage", tabindex: 0, role: "button", onclick: choose, onkeydown }, title, ...children);
}

const used = plan.devices.filter((device) => plan.stages.some((stage) => deviceOf(stage) === device));
const laneOf = (stage) => Math.max(used.indexOf(deviceOf(stage)), 0);
const LEFT = 20 + 7.5 * most(used, (device) => Math.max(Math.min(device.name.length, 14), 9));
const laneName = (device, y) => svg("text", { x: 0, y, "font-weight": "bold" }, clipped(device.name, 14));

/** A lane for each device, and a column for each stage. */
function drawGraph() {
  const [wide, high, lane, gap, end] = [216, 56, 72, 84, 52];
  const boxes = plan.stages.map((stage, at) => ({ x: end + gap + at * (wide + gap), y: 26 + lane * laneOf(stage), wide }));
  const middle = 26 + (lane * (used.length - 1)) / 2;
  const right = end + gap + boxes.length * (wide + gap);
  boxes.push({ x: 0, y: middle, wide: end }, { x: right, y: middle, wide: end }, { x: 0, y: middle + 30, wide: end });
  const [width, height] = [right + end, 36 + lane * used.length];
  // A graph that is a little too wide shrinks, and one that is far too wide scrolls.
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, style: `max-width:${width}px;min-width:${0.8 * width}px` },
    svg("marker", { id: "head", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, orient: "auto" },
      svg("path", { d: "M0 0L8 4L0 8z", fill: "#566170" })));
  const labels = [];
  const arrivals = new Map();
  const ends = new Set();
  for (const [from, to, size] of plan.edges) {
    const [a, b] = [boxes[from], boxes[to]];
    const count = arrivals.get(to) ?? 0;
    arrivals.set(to, count + 1);
    const [x0, y0, x1, y1] = [a.x + a.wide, a.y + high / 2, b.x, b.y + high / 2 + [0, -16, 16][count % 3]];
    // One that skips stages runs in the gap above its own lane.
    const over = a.y - 8;
    const path = Math.abs(x1 - x0) > gap + 1
      ? `M${x0} ${y0}C${x0 + 30} ${y0} ${x0 + 10} ${over} ${x0 + 50} ${over}H${x1 - gap}`
        + `C${x1 - 40} ${over} ${x1 - 60} ${y1} ${x1} ${y1}`
      : `M${x0} ${y0}C${x0 + 30} ${y0} ${x0 + 10} ${y1} ${x1} ${y1}`;
    const names = [from, to].map((at) => plan.stages[at]?.name ?? plan.terminals[at - plan.stages.length]);
    picture.append(svg("path", { d: path, class: size ? "edge" : "edge local", "marker-end": "url(#head)" },
      svg("title", {}, `${names.join(" to ")}: ${size ? bytes(size) : "on one device"}`)));
    if (size && count < 3) {
      labels.push(svg("text", { x: x1 - 10, y: y1 - 4, "text-anchor": "end", class: "faint halo" }, bytes(size)));
    }
    ends.add(from).add(to);
  }
  plan.stages.forEach((stage, at) => {
    const { x, y } = boxes[at];
    const line = (row, text, style = {}) => svg("text", { x: x + 8, y: y + 17 + 16 * row, ...style }, text);
    picture.append(choosable(stage, svg("rect", { x, y, width: wide, height: high, rx: 6, fill: deviceOf(stage).colour }),
      line(0, clipped(`${stage.name} on ${deviceOf(stage).name}`, 26), { "font-weight": "bold" }),
      line(1, stage.modules), line(2, seconds(stage.time))));
  });
  plan.terminals.forEach((name, at) => {
    const box = boxes[plan.stages.length + at];
    if (ends.has(plan.stages.length + at)) {
      picture.append(svg("text", { x: box.x + 5, y: box.y + high / 2 + 4 }, name));
    }
  });
  labels.forEach((label) => picture.append(label));
  byId("graph").append(picture);
}

const total = most(plan.stages, (stage) => stage.start + stage.time) || 1;

/** A picture with a row for each device, over an axis of time. Returns it with the place of a time. */
function timeChart(id, row) {
  const [width, height] = [Math.max(byId(id).clientWidth, 480), row * used.length];
  const x = (time) => LEFT + ((width - LEFT - 24) * time) / total;
  const picture = svg("svg", { width, height: height + 20 });
  const power = 10 ** Math.floor(Math.log10(total / 4));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => total / each <= width / 110) ?? total;
  for (let time = 0; time <= total; time += step) {
    picture.append(svg("line", { x1: x(time), x2: x(time), y2: height, class: "rule" }),
      svg("text", { x: x(time), y: height + 15, "text-anchor": "middle", class: "faint" }, seconds(time)));
  }
  used.forEach((device, lane) => picture.append(laneName(device, lane * row + 18)));
  byId(id).replaceChildren(picture);
  return [picture, x];
}

function drawSchedule() {
  const [picture, x] = timeChart("schedule", 30);
  const working = new Map();
  nodes.forEach((node) => working.has(node.stage) || working.set(node.stage, node.start));
  for (const stage of plan.stages) {
    const [y, colour, end] = [30 * laneOf(stage) + 2, deviceOf(stage).colour, x(stage.start + stage.time)];
    const from = (start, opacity) => svg("rect", { x: start, y, width: Math.max(end - start, 1), height: 24, fill: colour, opacity });
    const fits = end - x(stage.start) > 8 * stage.name.length;
    picture.append(choosable(stage, from(x(stage.start), 0.4), from(x(working.get(stage) ?? stage.start), 1),
      svg("text", { x: x(stage.start) + 5, y: y + 16 }, fits ? stage.name : "")));
  }
}

/** Each pixel shows the most that any node in it holds, so no peak is lost however many there are. */
function drawMemory() {
  const [row, high] = [72, 58];
  const [picture, x] = timeChart("memory", row);
  used.forEach((device, lane) => {
    const [left, right, floor] = [Math.round(x(0)), Math.round(x(total)), lane * row + high + 6];
    const top = Math.max(device.peak, device.capacity < 3 * device.peak ? device.capacity : 0) || 1;
    const y = (size) => floor - (high * Math.min(size, top)) / top;
    const columns = new Array(right - left + 1).fill(null);
    for (const node of nodes.filter((each) => deviceOf(each.stage) === device)) {
      const last = Math.min(Math.round(x(node.start + node.time)), right);
      for (let at = Math.max(Math.round(x(node.start)), left); at <= last; ++at) {
        columns[at - left] = node.memory >= (columns[at - left]?.memory ?? 0) ? node : columns[at - left];
      }
    }
    const outline = columns.map((node, at) => `V${y(Math.max(node?.memory ?? 0, device.weights)).toFixed(1)}H${left + at + 1}`);
    const title = svg("title");
    const onmousemove = (event) => {
      const node = columns[Math.round(event.offsetX) - left];
      title.textContent = node ? `${node.name}: ${bytes(node.memory)}` : `weights: ${bytes(device.weights)}`;
    };
    picture.append(svg("g", { onmousemove, fill: device.colour }, title,
      svg("rect", { x: left, y: y(device.weights), width: right - left + 1, height: floor - y(device.weights), opacity: 0.35 }),
      svg("path", { d: `M${left} ${y(device.weights)}${outline.join("")}V${y(device.weights)}z` })),
      svg("line", { x1: left, x2: right, y1: floor, y2: floor, class: "rule" }),
      svg("text", { x: 0, y: lane * row + 35, class: "faint" }, "peak"),
      svg("text", { x: 0, y: lane * row + 50, class: "faint" }, bytes(device.peak)));
    if (device.capacity && device.capacity <= top) {
      picture.append(svg("line", { x1: left, x2: right, y1: y(device.capacity), y2: y(device.capacity), class: "limit" }));
    }
  });
}

function drawTimeCharts() {
  drawSchedule();
  drawMemory();
}

byId("strategy").append(`strategy ${plan.strategy}`);
byId("findings").append(...plan.findings.map((line) => html("li", {}, line)));
drawBars();
drawGraph();
drawTimeCharts();
addEventListener("resize", drawTimeCharts);

"use strict";
// Names reach the page only as text nodes, never as markup.

const plan = JSON.parse(document.getElementById("data").textContent);
const UNKNOWN = { name: "?", label: "?", colour: "#cccccc" };
const deviceOf = (stage) => plan.devices[stage.device] ?? UNKNOWN;
const nodes = plan.nodes.map(([name, module, stage, start, time, weights, memory, reason]) => (
  { name, module, stage: plan.stages[stage], start, time, weights, memory, why: plan.reasons[reason] }));

const fetches = plan.fetches.map(([node, size, start, end, wait, homes]) => (
  { node: nodes[node], size, start, end, wait, homes }));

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
  const [scale, unit] = time >= 1 ? [1, "s"] : time >= 1e-4 ? [1e3, "ms"] : time >= 1e-7 ? [1e6, "us"] : [1e9, "ns"];
  return time ? `${Number((time * scale).toPrecision(3))} ${unit}` : "0";
}

function drawBars() {
  const largest = most(plan.devices, (device) => Math.max(device.peak, device.capacity));
  for (const device of plan.devices) {
    const parts = { weights: device.weights, ...(device.cache > 0 && { cache: device.cache }),
                    activations: device.peak - device.weights - device.cache - device.workspace,
                    workspace: device.workspace };
    const whole = device.capacity || largest || 1;
    const share = `${Math.round((100 * device.peak) / whole)}%`;
    byId("bars").append(
      html("span", {}, html("i", { class: "key", style: `background:${device.colour}` }), device.label),
      html("div", { class: device.capacity ? "bar" : "bar open" }, ...Object.entries(parts).map(([kind, size]) =>
        html("div", { class: kind, style: `width:${(100 * size) / whole}%`, title: `${kind} ${bytes(size)}` }))),
      html("span", {}, bytes(device.peak) + (device.capacity ? ` of ${bytes(whole)}, ${share}` : ", no limit")
        + (device.streamed ? `; streams ${bytes(device.streamed)}` : "")
        + (device.in_file ? `; ${bytes(device.in_file)} in the file` : "")));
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

/** The longest of a name's forms that fits. They come with the plan, longest first. */
const fitting = (forms, length) => forms.find((form) => form.length <= length) ?? clipped(forms.at(-1), length);

/** A column for each device, and a row for each stage. Arrows run in the gaps between the columns. */
function drawGraph() {
  const [high, row, gap, margin, end] = [54, 62, 44, 110, 24];
  const wide = Math.min(Math.max((byId("graph").clientWidth - margin) / used.length - gap, 130), 520);
  const left = (stage) => margin + (stage ? laneOf(stage) : 0) * (wide + gap);
  const boxes = plan.stages.map((stage, at) => ({ x: left(stage), y: end + 6 + at * row, high }));
  const bottom = end + 6 + boxes.length * row;
  boxes.push({ x: left(plan.stages[0]), y: 0, high: end }, { x: left(plan.stages.at(-1)), y: bottom, high: end },
    { x: margin + (plan.stages[0] && laneOf(plan.stages[0]) ? 0 : wide + gap), y: 0, high: end });
  const picture = svg("svg", { width: margin + used.length * (wide + gap), height: bottom + end + 2 },
    svg("marker", { id: "head", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" },
      svg("path", { d: "M0 0L8 4L0 8z", fill: "#566170" })));
  const labels = [];
  const arrivals = new Map();
  const ends = new Set();
  for (const [from, to, size] of plan.edges) {
    const [a, b] = [boxes[from], boxes[to]];
    const count = arrivals.get(to) ?? 0;
    arrivals.set(to, count + 1);
    const side = a.x > b.x ? 1 : -1;
    const [x0, x1] = [a.x < b.x ? a.x + wide : a.x, side > 0 ? b.x + wide : b.x];
    const y1 = b.y + b.high / 2 + [0, -0.28, 0.28][count % 3] * b.high;
    const path = `M${x0} ${a.y + a.high - 4}H${x1 + side * (16 + 6 * (from % 4))}V${y1}H${x1}`;
    const names = [from, to].map((at) => plan.stages[at]?.name ?? plan.terminals[at - plan.stages.length]);
    picture.append(svg("path", { d: path, class: size ? "edge" : "edge local", "marker-end": "url(#head)" },
      svg("title", {}, `${names.join(" to ")}: ${size ? bytes(size) : "on one device"}`)));
    if (size && count < (b.high === high ? 3 : 1)) {
      const place = { x: x1 + side * 40, y: y1 + 4, "text-anchor": side > 0 ? "start" : "end" };
      labels.push(svg("text", { ...place, class: "faint halo" }, bytes(size)));
    }
    ends.add(from).add(to);
  }
  const letters = Math.floor((wide - 12) / 6.4);
  plan.stages.forEach((stage, at) => {
    const { x, y } = boxes[at];
    const line = (number, text, style = {}) => svg("text", { x: x + 8, y: y + 16 + 16 * number, ...style }, text);
    const title = `${stage.name} on ${deviceOf(stage).name}`;
    const heading = fitting([`${title}, ${seconds(stage.time)}`, title, stage.name], letters);
    const lines = stage.ends.map((forms, number) => (number ? `to ${fitting(forms, letters - 3)}` : fitting(forms, letters)));
    picture.append(choosable(stage, svg("rect", { x, y, width: wide, height: high, rx: 6, fill: deviceOf(stage).colour }),
      line(0, heading, { "font-weight": "bold" }),
      ...lines.map((text, number) => line(number + 1, text))));
  });
  plan.terminals.forEach((name, at) => {
    const { x, y } = boxes[plan.stages.length + at];
    if (ends.has(plan.stages.length + at)) {
      picture.append(svg("rect", { x, y: y + 1, width: wide, height: end - 1, rx: 6, class: "rule", fill: "none" }),
        svg("text", { x: x + 8, y: y + 16 }, name));
    }
  });
  labels.forEach((label) => picture.append(label));
  byId("graph").replaceChildren(picture);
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
  const row = fetches.length ? 42 : 30;
  const [picture, x] = timeChart("schedule", row);
  const working = new Map();
  nodes.forEach((node) => working.has(node.stage) || working.set(node.stage, node.start));
  for (const stage of plan.stages) {
    const [y, colour, end] = [row * laneOf(stage) + 2, deviceOf(stage).colour, x(stage.start + stage.time)];
    const from = (start, opacity) => svg("rect", { x: start, y, width: Math.max(end - start, 1), height: 24, fill: colour, opacity });
    const fits = end - x(stage.start) > 8 * stage.name.length;
    picture.append(choosable(stage, from(x(stage.start), 0.4), from(x(working.get(stage) ?? stage.start), 1),
      svg("text", { x: x(stage.start) + 5, y: y + 16 }, fits ? stage.name : "")));
  }
  for (const { node, size, start, end, wait, homes } of fetches) {
    const y = row * laneOf(node.stage) + 2;
    const from = homes.length ? ` from ${homes.join(" and ")}` : "";
    const bar = (left, right, more) => svg("rect", { x: x(left), width: Math.max(x(right) - x(left) - 0.5, 0.5), ...more });
    picture.append(svg("g", { class: "fetch" },
      svg("title", {}, `${node.name} fetches ${bytes(size)}${from}, and waits ${seconds(wait)}`),
      bar(start, end, { y: y + 27, height: 8, fill: "#566170" }),
      ...(wait > 0 ? [bar(node.start - wait, node.start, { y: y + 19, height: 5, fill: "#ffffff", opacity: 0.7 })] : [])));
  }
}

/** Each pixel shows the most that any node in it holds, so no peak is lost however many there are. */
function drawMemory() {
  const [row, high] = [72, 58];
  const [picture, x] = timeChart("memory", row);
  used.forEach((device, lane) => {
    const [left, right, floor] = [Math.round(x(0)), Math.round(x(total)), lane * row + high + 6];
    const [above, room] = [device.peak - device.weights, device.capacity - device.weights];
    const top = Math.max(above, room < 2 * above ? room : 0) || 1;
    const y = (size) => floor - (high * Math.min(size - device.weights, top)) / top;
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
      svg("path", { d: `M${left} ${y(device.weights)}${outline.join("")}V${y(device.weights)}z` })),
      svg("line", { x1: left, x2: right, y1: floor, y2: floor, class: "rule" }),
      svg("text", { x: 0, y: lane * row + 35, class: "faint" }, "up to"),
      svg("text", { x: 0, y: lane * row + 50, class: "faint" }, bytes(above)));
    if (device.capacity && room <= top) {
      picture.append(svg("line", { x1: left, x2: right, y1: y(device.capacity), y2: y(device.capacity), class: "limit" }));
    }
  });
}

function drawCharts() {
  drawGraph();
  drawSchedule();
  drawMemory();
}

byId("strategy").append(`strategy ${plan.strategy}`);
byId("findings").append(...plan.findings.map((line) => html("li", {}, line)));
drawBars();
drawCharts();
addEventListener("resize", drawCharts);

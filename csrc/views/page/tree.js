"use strict";
// The table of modules. It holds only the rows that are unfolded, and of a long list a page at a time.

const PAGE = 200;

/** A row. Its kind is "module", "operator", or "loose" for the operators that a module has beside its submodules. */
function newEntry(kind, name, path, parent) {
  return { kind, name, path, parent, children: [], nodes: 0, weights: 0, time: 0, devices: new Map(), reasons: new Set(),
           open: false, shown: PAGE };
}

function count(entry, node) {
  entry.nodes += 1;
  entry.weights += node.weights;
  entry.time += node.time;
  entry.devices.set(deviceOf(node.stage), (entry.devices.get(deviceOf(node.stage)) ?? 0) + 1);
  entry.reasons.add(node.why);
}

const hasSubmodules = (entry) => entry.children.some((child) => child.kind === "module");

/** Puts a module's own operators into one row after its submodules, so that those stay in view. */
function foldLooseOperators(module) {
  const operators = module.children.filter((child) => child.kind === "operator");
  if (operators.length > 1 && hasSubmodules(module)) {
    const loose = { ...newEntry("loose", `${operators.length} operators`, module.path, module), children: operators };
    operators.forEach((operator) => count(loose, operator.node));
    module.children = [...module.children.filter((child) => child.kind === "module"), loose];
  }
}

const root = newEntry("module", "", "", null);
const entries = [];  // What a search can find.
const modules = new Map();
for (const node of nodes) {
  const holders = [root];
  for (const name of node.module ? node.module.split(".") : []) {
    const parent = holders.at(-1);
    const path = parent === root ? name : `${parent.path}.${name}`;
    if (!modules.has(path)) {
      modules.set(path, newEntry("module", name, path, parent));
      parent.children.push(modules.get(path));
      entries.push(modules.get(path));
    }
    holders.push(modules.get(path));
  }
  const name = node.module ? node.name.replace(`${node.module}/`, "") : node.name;
  const leaf = { ...newEntry("operator", name, node.name, holders.at(-1)), node };
  holders.at(-1).children.push(leaf);
  entries.push(leaf);
  [...holders, leaf].forEach((entry) => count(entry, node));
}
[root, ...modules.values()].forEach(foldLooseOperators);

let listed = root;  // Or the results of a search, which show their whole paths.

/** A name that may go on in the next line after each dot or slash. */
const breakable = (name) => name.split(/(?<=[./])/).flatMap((part) => [part, html("wbr")]);

function rowOf(entry, depth) {
  const isLoose = entry.kind === "loose";
  const name = breakable(depth === 0 && !isLoose ? entry.path : entry.name);
  const title = isLoose ? `operators directly in ${entry.path || "the model"}` : entry.path;
  const toggle = () => {
    entry.open = !entry.open;
    const at = row.sectionRowIndex;
    drawTree();
    byId("tree").rows[at].querySelector("button").focus({ preventScroll: true });
  };
  const devices = [...entry.devices];
  const why = entry.reasons.size === 1 ? [...entry.reasons][0] : `${entry.reasons.size} reasons`;
  const number = (text) => html("td", { class: "number" }, text);
  const row = html("tr", {},
    html("td", { style: `padding-left:${8 + 16 * depth}px`, title }, entry.node
      ? html("span", { class: "leaf" }, ...name)
      : html("button", { type: "button", class: entry.kind, "aria-expanded": entry.open, onclick: toggle }, ...name)),
    html("td", { title: devices.map(([device, count]) => `${device.name}: ${count}`).join("\n") },
      html("span", { class: "strip" },
        ...devices.map(([device, count]) => html("i", { style: `flex:${count} 0 3px;background:${device.colour}` }))),
      devices.map(([device]) => device.name).join(", ")),
    number(entry.node ? "" : entry.nodes), number(entry.weights ? bytes(entry.weights) : ""),
    number(entry.time ? seconds(entry.time) : ""), html("td", {}, why));
  return row;
}

function addRows(parent, depth, rows) {
  for (const entry of parent.children.slice(0, parent.shown)) {
    rows.append(rowOf(entry, depth));
    if (entry.open) {
      addRows(entry, depth + 1, rows);
    }
  }
  if (parent.children.length > parent.shown) {
    const onclick = () => {
      parent.shown += PAGE;
      drawTree();
    };
    rows.append(html("tr", {}, html("td", { colspan: 6, style: `padding-left:${8 + 16 * depth}px` },
      html("button", { type: "button", class: "more", onclick }, `show more of ${parent.children.length}`))));
  }
  return rows;
}

function drawTree() {
  byId("tree").replaceChildren(addRows(listed, 0, document.createDocumentFragment()));
}

/** Opens the modules that `wanted` picks, outermost first, for as long as the rows stay few. */
function unfold(wanted, mostRows) {
  [root, ...modules.values()].forEach((module) => module.children.forEach((child) => (child.open = false)));
  let rows = Math.min(root.children.length, PAGE);
  const queue = root.children.slice(0, PAGE);
  for (const entry of queue) {
    if (!entry.node && wanted(entry) && rows + Math.min(entry.children.length, PAGE) <= mostRows) {
      entry.open = true;
      rows += Math.min(entry.children.length, PAGE);
      queue.push(...entry.children.slice(0, PAGE));
    }
  }
}

function search() {
  const query = byId("search").value.trim().toLowerCase();
  const words = query.split(/\s+/);
  const has = (entry, word) => entry.path.toLowerCase().includes(word)
    || [entry.node?.stage.name, entry.node && deviceOf(entry.node.stage).name].some((name) => name?.toLowerCase() === word);
  // What is inside a module that matches is listed under that module.
  const matches = new Set(entries.filter((entry) => words.every((word) => has(entry, word))));
  const found = [...matches].filter((entry) => !matches.has(entry.parent));
  listed = query ? { children: found, shown: PAGE } : root;
  byId("count").textContent = query ? `${found.length} found` : `${root.nodes} nodes`;
  drawTree();
}

function showStage(stage) {
  byId("search").value = stage.name;
  search();
  byId("modules").scrollIntoView();
}

function reset(wanted, mostRows = 2 * PAGE) {
  byId("search").value = "";
  unfold(wanted, mostRows);
  search();
}

const isCut = (entry) => entry.devices.size > 1 || entry.nodes === root.nodes;
byId("search").addEventListener("input", search);
byId("cuts").addEventListener("click", () => reset(isCut));
byId("fold").addEventListener("click", () => reset(() => false));
reset((entry) => isCut(entry) && hasSubmodules(entry), 30);

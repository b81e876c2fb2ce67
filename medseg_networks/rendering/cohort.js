"use strict";

const PAGE_SIZE = 100; // Rows are appended as the table is scrolled.
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

const report = JSON.parse(document.getElementById("content").textContent);
const previews = new Map(report.previews.map(preview => [preview.case, preview]));
const numberFormats = [0, 1, 2].map(
  digits => new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }));
const collator = new Intl.Collator("en", { numeric: true });
let selectedCase = null;

function findElement(selector) {
  return document.querySelector(selector);
}

// Strings among the children become text nodes, so a name is never parsed as HTML.
function createElement(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "circle", "rect", "line", "text", "title"].includes(tag);
  const element = isSvg ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function formatNumber(value, digits) {
  if (value == null) return "–";
  const magnitude = Math.abs(value);
  return numberFormats[digits ?? (magnitude >= 100 ? 0 : magnitude >= 1 ? 1 : 2)].format(value);
}

function createTextCell(text, className = "") {
  return createElement("td", { class: `text ${className}`, title: text }, text);
}

function createValueCell(structure) {
  if (!structure) return createElement("td");
  const className = structure.outlier ? "outlier" : structure.status ?? "";
  return createElement("td", { class: className }, formatNumber(structure.value));
}

// A table that is sorted by a click on a header. A column has a title, a unit, getKey(item) and createCell(item).
class SortableTable {
  constructor(panel, columns, items, onSelect) {
    this.scroller = panel.querySelector(".scroller");
    this.body = panel.querySelector("tbody");
    this.columns = columns;
    this.items = items;
    this.onSelect = onSelect;
    this.isShown = () => true;
    this.headers = columns.map(column => this.createHeader(column));
    panel.querySelector("thead").append(createElement("tr", {}, ...this.headers));
    this.scroller.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = this.scroller;
      if (scrollTop + 2 * clientHeight > scrollHeight) this.appendRows();
    });
    this.renderRows();
  }

  createHeader(column) {
    const header = createElement("th", { scope: "col", class: column.isText ? "text" : "" },
      createElement("button", {}, column.title), createElement("small", {}, column.unit ?? ""));
    header.addEventListener("click", () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      for (const other of this.headers) other.ariaSort = null;
      header.ariaSort = sign > 0 ? "ascending" : "descending";
      this.sortItems(column, sign);
    });
    return header;
  }

  sortItems(column, sign) {
    this.items = this.items.toSorted((first, second) => {
      const firstKey = column.getKey(first);
      const secondKey = column.getKey(second);
      if (firstKey == null || secondKey == null) return (firstKey == null) - (secondKey == null);
      return sign * (typeof firstKey === "string" ? collator.compare(firstKey, secondKey) : firstKey - secondKey);
    });
    this.renderRows();
  }

  renderRows() {
    this.shownItems = this.items.filter(this.isShown);
    this.body.replaceChildren();
    this.scroller.scrollTop = 0;
    this.appendRows();
  }

  appendRows() {
    const start = this.body.rows.length;
    for (const item of this.shownItems.slice(start, start + PAGE_SIZE)) {
      const row = createElement("tr", {}, ...this.columns.map(column => column.createCell(item)));
      row.classList.toggle("selected", item === selectedCase);
      row.addEventListener("click", () => this.onSelect(item));
      this.body.append(row);
    }
  }

  highlightItem(item) {
    this.body.querySelector(".selected")?.classList.remove("selected");
    const index = this.shownItems.indexOf(item);
    while (index >= this.body.rows.length) this.appendRows();
    this.body.rows[index]?.classList.add("selected");
    return this.body.rows[index];
  }
}

// The table of cases.

function hasStructure(item, predicate) {
  return item.structures.some(predicate);
}

function getStructure(item, column) {
  return item.structures.find(structure => structure.column === column);
}

const GROUPS = {
  "all": () => true,
  "segmented": item => item.status === "segmented",
  "flagged": item => item.flags.length > 0,
  "with an outlier": item => hasStructure(item, structure => structure.outlier),
  "with a truncated structure": item => hasStructure(item, structure => structure.status === "truncated"),
  "with a structure not found": item => hasStructure(item, structure => structure.value == null),
  "rejected": item => item.status === "rejected",
  "skipped": item => item.status === "skipped",
};

function createReviewCell(item) {
  if (item.status !== "segmented") {
    const cell = createTextCell(`${item.status}: ${item.reason}`, item.status);
    cell.colSpan = 2 + report.columns.length;
    return cell;
  }
  if (item.flags.length) return createTextCell(item.flags.join("; "), "flagged");
  return createTextCell(GROUPS["with an outlier"](item) ? "outlier" : "", "flagged");
}

function createCaseTable() {
  const ranks = new Map(report.cases.map((item, rank) => [item, rank]));
  const ifSegmented = createCell => item => item.status === "segmented" ? createCell(item) : "";
  const columns = [
    { title: "case", isText: true, getKey: item => item.name, createCell: item => createTextCell(item.name) },
    { title: "review", isText: true, getKey: item => ranks.get(item), createCell: createReviewCell },
    {
      title: "confidence",
      getKey: item => item.confidence,
      createCell: ifSegmented(item => createElement("td", {}, formatNumber(item.confidence, 2))),
    },
    ...report.columns.map(({ name, unit }, index) => ({
      title: name,
      unit,
      getKey: item => getStructure(item, index)?.value,
      createCell: ifSegmented(item => createValueCell(getStructure(item, index))),
    })),
  ];
  return new SortableTable(findElement("#cases"), columns, report.cases, selectCase);
}

function filterCases() {
  const text = findElement("#search").value.trim().toLowerCase();
  const isInGroup = GROUPS[findElement("#group").value];
  caseTable.isShown = item =>
    isInGroup(item) && [item.name, item.reason, ...item.flags, ...item.repairs].join("\n").toLowerCase().includes(text);
  caseTable.renderRows();
  const counts = [caseTable.shownItems.length, report.cases.length].map(count => formatNumber(count, 0));
  findElement("#match-count").textContent = counts.join(" of ");
}

function renderSummary() {
  const counts = new Map(Object.entries(GROUPS).map(([name, test]) => [name, report.cases.filter(test).length]));
  for (const [name, count] of counts) {
    if (count) findElement("#group").append(new Option(`${name} (${formatNumber(count, 0)})`, name));
  }
  findElement("#summary").textContent = ["segmented", "flagged", "rejected", "skipped"]
    .map(name => `${formatNumber(counts.get(name), 0)} ${name}`).join(", ");
  findElement("#models").textContent = report.models.join(", ");
}

// The distributions and the table of hearts.

function computeTicks(maximum) {
  const power = 10 ** Math.floor(Math.log10(maximum / 5));
  const step = [1, 2, 5, 10].map(factor => factor * power).find(size => maximum / size <= 8);
  return Array.from({ length: Math.ceil(maximum / step) + 1 }, (_, index) => index * step);
}

function createDistribution(column, index) {
  const points = report.cases.map(item => ({ item, ...getStructure(item, index) }))
    .filter(point => point.value != null);
  const ticks = computeTicks(points.reduce((largest, point) => Math.max(largest, point.value), 0) || 1);
  const toPercent = value => `${100 * value / ticks.at(-1)}%`;
  const chart = createElement("svg", { role: "img", "aria-label": `The distribution of ${column.name}` });
  for (const tick of ticks) {
    const x = toPercent(tick);
    chart.append(createElement("line", { x1: x, x2: x, y1: 0, y2: 42 }),
      createElement("text", { x, y: 54 }, tick.toLocaleString("en", { maximumSignificantDigits: 6 })));
  }
  points.forEach(({ item, value, outlier, status }, number) => {
    const jitter = (number * 0.618034 + 0.5) % 1;
    const isEmphasized = outlier || points.length < 200;
    const dot = createElement("circle",
      { cx: toPercent(value), cy: 5 + 32 * jitter, r: isEmphasized ? 3.5 : 2, class: outlier ? "outlier" : status },
      createElement("title", {}, `${item.name}: ${formatNumber(value)} ${column.unit}`));
    dot.addEventListener("click", () => selectCase(item));
    chart.append(dot);
  });
  const [lower, median, upper] = column.quartiles ?? [];
  for (const [start, end] of column.quartiles ? [[lower, median], [median, upper]] : []) {
    chart.append(createElement("rect", { x: toPercent(start), width: toPercent(end - start), y: 2, height: 38 }));
  }
  const statistics = ` ${column.unit} · median ${formatNumber(median)}, quartiles ${formatNumber(lower)} to ` +
    `${formatNumber(upper)} · ${formatNumber(column.count, 0)} complete, ` +
    `${points.filter(point => point.outlier).length} outlying (red), ` +
    `${formatNumber(points.length - column.count, 0)} truncated (grey)`;
  const caption = createElement("figcaption", {},
    createElement("b", {}, column.name), createElement("span", { class: "muted" }, statistics));
  return createElement("figure", {}, caption, chart);
}

function renderDistributions() {
  const panel = findElement("#distributions");
  if (!panel.children.length) panel.append(...report.columns.map(createDistribution));
}

function createHeartTable() {
  const textColumns = { case: "case", end_diastole: "end-diastole", end_systole: "end-systole" };
  const numberColumns = [
    ["lv_edv_ml", "LV EDV", "mL"], ["lv_esv_ml", "LV ESV", "mL"], ["lv_ef_percent", "LV EF", "%"],
    ["rv_edv_ml", "RV EDV", "mL"], ["rv_esv_ml", "RV ESV", "mL"], ["rv_ef_percent", "RV EF", "%"],
    ["myocardial_mass_g", "myocardium", "g"], ["confidence", "confidence", ""],
  ];
  const columns = [
    ...Object.entries(textColumns).map(([key, title]) =>
      ({ title, isText: true, getKey: heart => heart[key], createCell: heart => createTextCell(heart[key] ?? "") })),
    ...numberColumns.map(([key, title, unit]) =>
      ({ title, unit, getKey: heart => heart[key], createCell: heart => createValueCell({ value: heart[key] }) })),
  ];
  const selectHeart = heart => selectCase(report.cases.find(item => item.name === heart.diastolic_case));
  return new SortableTable(findElement("#hearts"), columns, report.hearts, selectHeart);
}

function selectTab(selectedTab) {
  for (const tab of document.querySelectorAll("[role=tab]")) {
    tab.ariaSelected = String(tab === selectedTab);
    document.getElementById(tab.getAttribute("aria-controls")).hidden = tab !== selectedTab;
  }
  if (!findElement("#distributions").hidden) renderDistributions();
}

// The selected case.

function createView(view) {
  const scan = createElement("img", { class: "scan" });
  const overlay = createElement("img", { class: "overlay", alt: "" });
  const layers = createElement("div", { class: "layers" }, scan, overlay);
  const caption = createElement("figcaption");
  const slider = createElement("input",
    { type: "range", max: view.slices.length - 1, value: view.start, "aria-label": `${view.name} slice` });
  slider.style.visibility = view.slices.length > 1 ? "" : "hidden";

  function showSlice() {
    const slice = view.slices[slider.valueAsNumber];
    scan.src = slice.scan;
    overlay.hidden = !slice.overlay;
    if (slice.overlay) overlay.src = slice.overlay;
    caption.textContent = [view.name, slice.title].filter(Boolean).join(", ");
    scan.alt = caption.textContent;
  }

  scan.addEventListener("load",
    () => layers.style.setProperty("--aspect", view.aspect ?? scan.naturalWidth / scan.naturalHeight));
  slider.addEventListener("input", showSlice);
  layers.addEventListener("wheel", event => {
    const previous = slider.value;
    slider.stepUp(Math.sign(event.deltaY));
    if (slider.value !== previous) event.preventDefault(); // At either end, the page scrolls.
    showSlice();
  }, { passive: false });
  const figure = createElement("figure", {}, layers, slider, caption);
  layers.addEventListener("click", () => figure.parentElement.prepend(figure)); // The first view is the large one.
  showSlice();
  return figure;
}

function renderStructures(item, legend) {
  const hasValue = key => item.structures.some(structure => structure[key] != null);
  const formatIntensity = structure => structure.mean_intensity == null ? "–"
    : `${formatNumber(structure.mean_intensity)} ± ${formatNumber(structure.std_intensity)}`;
  const columns = [
    ["count", "count", structure => formatNumber(structure.count, 0)],
    ["mean_area_um2", "mean area, µm²", structure => formatNumber(structure.mean_area_um2)],
    ["status", "status", structure => structure.status?.replace("_", " ") ?? ""],
    ["confidence", "confidence", structure => formatNumber(structure.confidence, 2)],
    ["mean_intensity", "intensity", formatIntensity],
  ].filter(([key]) => hasValue(key));
  const titles = [report.columns[item.structures[0]?.column]?.unit ?? "", ...columns.map(([, title]) => title)];
  findElement("#structures").hidden = !item.structures.length;
  findElement("#structures thead").replaceChildren(createElement("tr", {},
    createElement("th", { class: "text" }, "structure"), ...titles.map(title => createElement("th", {}, title))));
  findElement("#structures tbody").replaceChildren(...item.structures.map(structure => {
    const { name } = report.columns[structure.column];
    const swatch = createElement("span", { class: "swatch" });
    swatch.style.background = legend[name] ?? "";
    return createElement("tr", {}, createElement("td", { class: "text" }, swatch, name), createValueCell(structure),
      ...columns.map(([, , format]) => createElement("td", {}, format(structure))));
  }));
}

function renderCase(item) {
  const preview = item.script && previews.get(item.name);
  const createNotes = (texts, className) => texts.map(text => createElement("li", { class: className }, text));
  findElement("#case-name").textContent = item.name;
  findElement("#notes").replaceChildren(
    ...createNotes(item.reason ? [`${item.status}: ${item.reason}`] : [], item.status),
    ...createNotes(item.flags, "flagged"), ...createNotes(item.repairs, "repair"));
  findElement("#views").replaceChildren(...(preview?.views ?? []).map(createView));
  findElement("#overlay-control").hidden = !item.script;
  findElement("#details").textContent = item.details ?? "";
  renderStructures(item, preview?.legend ?? {});
}

// Each case's script in report_parts/ calls this function.
function addPreview(preview) {
  previews.set(preview.case, preview);
  if (selectedCase?.name === preview.case) renderCase(selectedCase);
}

function loadPreview(item) {
  const script = createElement("script", { src: `./${item.script}` });
  script.addEventListener("error", () => {
    if (item === selectedCase) findElement("#views").append("The images need report_parts/ beside this page.");
  });
  document.head.append(script);
}

function selectCase(item) {
  selectedCase = item;
  renderCase(item);
  if (item.script && !previews.has(item.name)) loadPreview(item);
  return caseTable.highlightItem(item);
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (step) {
    const next = caseTable.shownItems[caseTable.shownItems.indexOf(selectedCase) + step];
    if (next) selectCase(next).scrollIntoView({ block: "center" });
    event.preventDefault();
  } else if (event.key.toLowerCase() === "o" && event.target.id !== "search") {
    findElement("#overlay").click();
  }
}

const caseTable = createCaseTable();
createHeartTable();
renderSummary();
findElement("[aria-controls=hearts]").hidden = !report.hearts.length;
findElement("#search").addEventListener("input", filterCases);
findElement("#group").addEventListener("change", filterCases);
findElement("#overlay").addEventListener("change",
  event => findElement("#views").classList.toggle("no-overlay", !event.target.checked));
for (const tab of document.querySelectorAll("[role=tab]")) tab.addEventListener("click", () => selectTab(tab));
document.addEventListener("keydown", handleKey);
if (report.cases.length) {
  filterCases();
  selectCase(report.cases.find(GROUPS.segmented) ?? report.cases[0]);
}

// Narrows the grids, keeps their headings in view, and moves the focus in them.

const GRIDS = all(".package").map((section) => ({
  section,
  name: section.dataset.package,
  head: section.querySelector("thead"),
  body: section.querySelector("tbody"),
  columns: all(".release", section).map((heading) => ({ heading, version: heading.textContent })),
  rows: all("tbody tr", section).map((row) => ({
    row,
    words: row.dataset.words.toLowerCase(),
    cells: [...row.cells].slice(1),
  })),
}));
let nextReveal = 0;

const shownCells = (row) => all("td:not([hidden]) > a.cell", row);
const isInSomeRow = (word) => GRIDS.some((grid) => grid.rows.some((row) => row.words.includes(word)));

function cellOf(name, id, version) {
  const grid = GRIDS.find((each) => each.name === name);
  const place = grid?.columns.findIndex((column) => column.version === version);
  return grid?.rows.find(({ row }) => row.dataset.case === id)?.cells[place]?.querySelector("a");
}

function passes(grid, { row, words: text }, words, { kind, open, feature }) {
  return (
    words.every((word) => text.includes(word) || packageNamed(word)?.name === grid.name) &&
    (!kind || row.dataset.kind === kind) &&
    (!open || "open" in row.dataset) &&
    (!feature || !row.dataset.features || row.dataset.features.split(" ").includes(feature))
  );
}

// Returns the cases that are left. Nothing here asks for a size, which would lay the page out for each grid.
function narrow(grid, { words, asked }, chosen) {
  const { verdict } = chosen;
  const asks = asked.filter((ask) => isAbout(ask, grid.name));
  const wanted = grid.columns.map(
    ({ version }) => !asked.length || asks.some((ask) => ask.isRange || takesIn(ask, version)),
  );
  const hasCell = (cells) =>
    cells.some((cell, place) => wanted[place] && (!verdict || cell.firstChild.classList.contains(verdict)));
  const left = grid.rows.filter((entry) => passes(grid, entry, words, chosen) && hasCell(entry.cells));
  show(grid.section, left.length > 0);
  if (!left.length) return [];
  const kept = new Set(left);
  for (const entry of grid.rows) show(entry.row, kept.has(entry));
  for (const { cells } of left) cells.forEach((cell, place) => show(cell, wanted[place]));
  grid.columns.forEach(({ heading }, place) => show(heading, wanted[place]));
  grid.body.style.setProperty("--columns", wanted.filter(Boolean).length);
  const first = left.find(({ row }) => shownCells(row).length);
  if (first) makeTabStop(shownCells(first.row).at(-1));
  return left.map(({ row }) => row.dataset.case);
}

function scrollToNewest() {
  const shown = GRIDS.filter((grid) => !grid.section.hidden);
  const overflows = shown.map(({ body }) => body.scrollWidth - body.clientWidth);
  shown.forEach((grid, place) => (grid.body.scrollLeft = grid.head.scrollLeft = overflows[place]));
  shown.forEach((grid, place) => show(grid.head.querySelector(".more"), overflows[place] > 0));
}

// Nothing in a box that scrolls sideways can stick to the window, so the headings have a box of their own.
function scrollTogether({ head, body }) {
  const followed = new Map(); // a box that we moved must not move the other back
  for (const [box, other] of [[head, body], [body, head]]) {
    box.addEventListener("scroll", () => {
      if (followed.get(box) !== box.scrollLeft) {
        other.scrollLeft = box.scrollLeft;
        followed.set(other, other.scrollLeft);
      }
      followed.delete(box);
      show(head.querySelector(".more"), box.scrollLeft >= 1);
    });
  }
  head.tabIndex = -1;
}

// Tab stops once in each grid, and the arrow keys move inside it.
function makeTabStop(cell) {
  const before = cell.closest("tbody").querySelector('a.cell[tabindex="0"]');
  if (before) before.tabIndex = -1;
  cell.tabIndex = 0;
}

// The browser takes a cell to be in view even where the case, the headings or the panel cover it.
function uncover(cell) {
  const gap = 6;
  const body = cell.closest("tbody");
  const nodes = [cell, cell.closest("tr").cells[0], body, body.previousElementSibling];
  const [box, title, frame, head] = nodes.map((node) => node.getBoundingClientRect());
  if (!box.width) return; // a filter hides it
  const floor = document.querySelector("body > .evidence")?.getBoundingClientRect().top ?? innerHeight;
  const shift = (start, end, from, to) => Math.min(start - from - gap, 0) || Math.max(end - to + gap, 0);
  body.scrollLeft += shift(box.left, box.right, title.right, frame.right);
  body.previousElementSibling.scrollLeft = body.scrollLeft; // or an earlier scroll of theirs would undo this
  scrollBy(0, shift(box.top, box.bottom, head.height, floor));
}

// In a large page, the rows around the cell get their true heights only in the frames that follow.
function reveal(cell, frames = 3) {
  uncover(cell);
  cancelAnimationFrame(nextReveal);
  if (frames && cell.closest(".large")) nextReveal = requestAnimationFrame(() => reveal(cell, frames - 1));
}

function focusCell(cell) {
  makeTabStop(cell);
  cell.focus({ preventScroll: true });
  reveal(cell);
}

function neighbour(cell, key) {
  const column = cell.parentElement.cellIndex;
  const line = ["ArrowLeft", "ArrowRight"].includes(key)
    ? shownCells(cell.closest("tr"))
    : all("tr:not([hidden])", cell.closest("tbody")).flatMap((row) => all("a", row.cells[column]));
  return line[line.indexOf(cell) + (["ArrowLeft", "ArrowUp"].includes(key) ? -1 : 1)];
}

document.documentElement.classList.add("scripted");
for (const cell of all("a.cell")) cell.tabIndex = -1;
GRIDS.forEach(scrollTogether);
document.addEventListener("keydown", (event) => {
  if (event.key.startsWith("Arrow") && !event.altKey && !event.metaKey && event.target.matches("a.cell")) {
    event.preventDefault();
    focusCell(neighbour(event.target, event.key) ?? event.target);
  }
});
document.addEventListener("keyup", (event) => {
  if (event.key === "Tab" && event.target.matches("a.cell")) reveal(event.target);
});

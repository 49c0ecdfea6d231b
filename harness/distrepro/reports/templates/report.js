"use strict";
// The grid and its evidence work without this script. It adds the filter, the keys and the copy button.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const shownCells = (root) => all("td:not([hidden]) > a.cell", root);

function filter() {
  const words = byId("words").value.toLowerCase().split(/\s+/);
  const release = byId("release").value.trim().replace(/\.$/, "");
  const verdict = byId("verdict").value;
  // 1.1 means 1.1 and 1.1.x, not 1.10.
  const wanted = (name) => !release || name === release || name.startsWith(release + ".");
  for (const section of all(".package")) {
    const columns = all(".release", section);
    for (const column of columns) column.hidden = !wanted(column.textContent);
    const rows = all("tbody tr", section);
    for (const row of rows) {
      all("td", row).forEach((cell, place) => (cell.hidden = columns[place].hidden));
      const text = row.dataset.words.toLowerCase();
      const hasCell = shownCells(row).some((cell) => !verdict || cell.classList.contains(verdict));
      row.hidden = !(hasCell && words.every((word) => text.includes(word)));
    }
    section.hidden = rows.every((row) => row.hidden);
    if (!section.hidden) makeTabStop(shownCells(rows.find((row) => !row.hidden)).at(-1));
    const scroller = section.querySelector(".scroller");
    scroller.scrollLeft = scroller.scrollWidth; // the newest releases matter most
    showScrollHint(scroller);
  }
  const shown = all("tbody tr:not([hidden])").length;
  byId("shown").textContent = shown ? `${shown} of ${all("tbody tr").length} cases` : "No case matches";
}

function showScrollHint(scroller) {
  scroller.querySelector(".more").hidden = scroller.scrollLeft < 1;
}

// Tab stops once in each grid, and the arrow keys move inside it.
function makeTabStop(cell) {
  for (const other of all("a.cell", cell.closest("table"))) other.tabIndex = other === cell ? 0 : -1;
}

function neighbour(cell, key) {
  const column = cell.parentElement.cellIndex;
  const line = ["ArrowLeft", "ArrowRight"].includes(key)
    ? shownCells(cell.closest("tr"))
    : all("tr:not([hidden])", cell.closest("tbody")).flatMap((row) => all("a", row.cells[column]));
  return line[line.indexOf(cell) + (["ArrowLeft", "ArrowUp"].includes(key) ? -1 : 1)];
}

function markChosen() {
  for (const cell of all(".chosen")) cell.classList.remove("chosen");
  const panel = document.querySelector(".evidence:target");
  const cell = panel && byId("c" + panel.id.slice(1));
  if (!cell) return;
  cell.classList.add("chosen");
  cell.scrollIntoView({ block: "nearest", inline: "nearest" });
  const covered = cell.getBoundingClientRect().bottom - panel.getBoundingClientRect().top;
  if (covered > 0) scrollBy(0, covered + 24);
}

async function copy(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected"; // a page served over plain HTTP has no clipboard
  }
}

function closePanel(link) {
  // Following the link would scroll its cell to the top of the window.
  const cell = byId(link.hash.slice(1));
  location.replace("#-");
  makeTabStop(cell);
  cell.focus({ preventScroll: true });
}

document.addEventListener("keydown", (event) => {
  const close = document.querySelector(".evidence:target .close");
  if (event.key === "Escape" && close) closePanel(close);
  if (event.key.startsWith("Arrow") && !event.altKey && event.target.matches("a.cell")) {
    event.preventDefault();
    const next = neighbour(event.target, event.key);
    if (next) {
      makeTabStop(next);
      next.focus();
    }
  }
});
document.addEventListener("click", (event) => {
  if (event.target.matches(".copy")) copy(event.target);
  if (event.target.matches(".close")) {
    event.preventDefault();
    closePanel(event.target);
  }
});
for (const scroller of all(".scroller")) scroller.addEventListener("scroll", () => showScrollHint(scroller));
byId("filters").hidden = false;
byId("filters").addEventListener("input", filter);
addEventListener("hashchange", markChosen);
addEventListener("load", markChosen);
filter();

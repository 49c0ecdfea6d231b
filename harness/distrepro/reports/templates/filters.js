// Keeps the filters, the grid and the address in step. The query holds the filters, the fragment a cell.

const FIELDS = all("input, select", byId("filters"));
let applied = null;

const valueOf = (field) => (field.type === "checkbox" ? (field.checked ? "1" : "") : field.value);

function applyFilters() {
  const chosen = Object.fromEntries(FIELDS.map((field) => [field.id, valueOf(field)]));
  if (applied === JSON.stringify(chosen)) return;
  applied = JSON.stringify(chosen);
  const question = readQuestion(chosen.words, chosen.release);
  const asks = question.asked.length > 0;
  const left = new Set(GRIDS.flatMap((grid) => narrow(grid, question, chosen))).size;
  const total = new Set(GRIDS.flatMap((grid) => grid.rows.map(({ row }) => row.dataset.case))).size;
  const narrowsRows =
    chosen.verdict || chosen.kind || chosen.open || chosen.feature || !question.words.every(packageNamed);
  const whyNone = asks && !narrowsRows ? "Not tested" : "No case matches";
  byId("shown").textContent = left ? `${left} of ${total} cases` : whyNone;
  show(byId("nothing"), !left && !asks);
  show(document.querySelector(".legend"), left > 0);
  showAnswers(question, (name, id) => {
    const grid = GRIDS.find((each) => each.name === name);
    const entry = grid?.rows.find(({ row }) => row.dataset.case === id);
    return !entry || passes(grid, entry, question.words, chosen);
  });
  scrollToNewest();
}

function writeAddress() {
  const address = new URL(location); // its other parameters may be what lets the reader in
  for (const field of FIELDS) {
    if (valueOf(field)) address.searchParams.set(field.id, valueOf(field));
    else address.searchParams.delete(field.id);
  }
  history.replaceState(null, "", address);
}

function readFields(query) {
  for (const field of FIELDS) {
    const value = new URLSearchParams(query).get(field.id) ?? "";
    if (field.type === "checkbox") field.checked = value === "1";
    else field.value = field.options ? value : value.slice(0, field.maxLength);
    if (field.selectedIndex < 0) field.selectedIndex = 0; // the list has no such option
  }
}

function followAddress() {
  readFields(location.search);
  applyFilters();
  showPanel();
}

byId("filters").hidden = false;
byId("filters").addEventListener("input", () => {
  applyFilters();
  writeAddress();
});
document.addEventListener("click", (event) => {
  if (!event.target.matches(".ask") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.pushState(null, "", location.pathname + location.search);
  readFields(event.target.search);
  writeAddress();
  followAddress();
  byId("answers").focus();
});
for (const name of ["popstate", "hashchange", "pageshow"]) addEventListener(name, followAddress);
followAddress();

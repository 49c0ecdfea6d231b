// Reads what was typed, and finds the releases that it names. What is said of a release comes from Python.

const AUDIT = JSON.parse(byId("answers").dataset.answers);
const OPERATOR = /^[=<>~!^]+$/;
const FILLERS = ["version", "release", "ver", "ver.", "v", "v.", "of", "is"];

const spelling = (name) => name.toLowerCase().replace(/[-_.]+/g, "-");
const OTHER_NAMES = new Map(Object.entries(AUDIT.otherNames));
const canonical = (name) => OTHER_NAMES.get(spelling(name)) ?? spelling(name);
const packageNamed = (word) => AUDIT.packages.find((each) => canonical(each.name) === canonical(word));

// Equal for the spellings of one release, such as 2.13 and 2.13.0+cpu.
function releaseKey(version) {
  const [, numbers, rest, label] = version.toLowerCase().match(/^(\d+(?:\.\d+)*)?([^+]*)(.*)$/s);
  const words = label.match(/[a-z]+/g);
  const isBuild = words?.every((word) => AUDIT.hardwareWords.includes(word));
  const release = (numbers ?? "").replace(/\b0+(?=\d)/g, "").replace(/(\.0)+$/, "");
  return [release, rest.replace(/[-_.]/g, ""), isBuild ? "" : label].join(" ");
}

// Enough of PEP 440 to find a release's neighbours: its numbers, and then whether it comes before or after them.
function isBefore(one, other) {
  const [first, second] = [one, other].map((version) => {
    const [, numbers, rest] = version.match(/^([\d.]*)([^+]*)/);
    const parts = numbers.split(".").filter(Boolean).map(Number);
    const stage = ["dev", "a", "b", "rc", "", "post"].indexOf(rest.match(/[a-z]*/)[0]);
    return [...parts, ...Array(8).fill(0)].slice(0, 8).concat(stage, Number(rest.match(/\d*$/)[0]));
  });
  const place = first.findIndex((part, at) => part !== second[at]);
  return first[place] < second[place];
}

function tokensOf(text) {
  return text
    .toLowerCase()
    .replace(/\[[\w\s,.-]*\]\s*(?=[=<>~!])/g, "") // a requirement's extras
    .replace(/([a-z])-(?=v?\d+\.\d)/g, "$1 ") // as pip lists what it installed
    .replace(/[=<>~!^]+/g, " $& ")
    .split(/[\s,;:"']+/)
    .filter((token) => token && !FILLERS.includes(token));
}

// The words to look for, and each release asked about. Among words, a number without a dot is a word.
function parse(text, isReleaseField) {
  const words = [];
  const asked = [];
  let operator = "";
  for (const token of tokensOf(text)) {
    const isPin = operator.startsWith("==");
    if (OPERATOR.test(token)) {
      operator = token;
    } else if (/^v?\d+\./.test(token) || (/^v?\d/.test(token) && (isReleaseField || isPin))) {
      const before = words.at(-1);
      const isStranger = before && !isInSomeRow(before) && !words.some(packageNamed);
      const name = before && (operator || packageNamed(before) || isStranger) ? words.pop() : "";
      const isRange = /[^=]/.test(operator);
      const isSeries = !isPin || /\.[*x]$/.test(token);
      asked.push({ name, version: token.replace(/^v|\.[*x]?$/g, ""), operator, isRange, isSeries });
      operator = "";
    } else {
      words.push(token);
      operator = "";
    }
  }
  return { words, asked };
}

function readQuestion(wordsText, releaseText) {
  const filter = parse(wordsText, false);
  let release = parse(releaseText, true);
  const text = releaseText.trim();
  if (!release.asked.length && GRIDS.some((grid) => grid.columns.some(({ version }) => version === text))) {
    release = { words: [], asked: [{ name: "", version: text }] }; // such as a commit's column
  }
  const words = [...filter.words, ...release.words];
  const asked = [...filter.asked, ...release.asked];
  const ofCase = GRIDS.find((grid) => grid.rows.some(({ row }) => words.includes(row.dataset.case)))?.name;
  const named = asked.find((ask) => ask.name)?.name ?? words.find(packageNamed) ?? ofCase ?? "";
  const lacksVersion = Boolean(text) && !release.asked.length;
  return { words, lacksVersion, asked: asked.map((ask) => ({ ...ask, name: ask.name || named })) };
}

const isAbout = (ask, name) => !ask.name || canonical(ask.name) === canonical(name);
const isExactly = (ask, version) => releaseKey(version) === releaseKey(ask.version);
// 1.1 means 1.1 and 1.1.x, not 1.10.
const takesIn = (ask, version) =>
  isExactly(ask, version) || (ask.isSeries && version.startsWith(ask.version + "."));

// Shows what `distrepro audit` says of a release. It judges nothing, and whatever it lacks is not tested.

const paragraph = (...children) => element("p", {}, ...children);
const tagOf = (status) => element("span", { className: `tag status-${status.replaceAll(" ", "-")}` }, status);
const command = (words) => element("code", {}, words);
const notClear = () =>
  paragraph("Not tested is not clear: ", command("distrepro check"), " runs the cases on your installation.");
const joined = (nodes) => nodes.flatMap((node, place) => (place ? [", ", node] : [node]));

function card(status, heading, ...children) {
  const top = element("h2", {}, tagOf(status), " ", heading);
  return element("section", { className: "answer" }, top, ...children);
}

function releaseLink(name, version) {
  const href = "?" + new URLSearchParams({ release: `${name}==${version}` });
  return element("a", { href, className: "ask" }, version);
}

function caseLink(name, id, version) {
  const cell = cellOf(name, id, version);
  return element(cell ? "a" : "span", { className: "id", ...(cell && { href: cell.hash }) }, id);
}

function bugItem(name, version, bug, finding) {
  const facts = finding.facts.map(([label, text]) => paragraph(element("b", {}, `${label}: `), text));
  const kind = bug.kind && element("span", { className: "kind" }, bug.kind);
  const link = caseLink(name, bug.id, version);
  const open = bug.isOpen && element("span", { className: "tag open" }, "open");
  const top = element("div", {}, tagOf(finding.status), " ", link, " ", open, " ", kind, " ", bug.title);
  return element("li", {}, top, element("div", { className: "advice" }, ...facts));
}

function fullAnswer(known, version, answer, isWanted) {
  const bugs = [];
  let hidden = 0;
  const quiet = new Map(); // the cases that need no action, by status and reason
  for (const [bug, finding] of answer.findings.map(([bug, at]) => [known.bugs[bug], known.findings[at]])) {
    if (!isWanted(known.name, bug.id)) {
      hidden += finding.facts.length > 0;
      continue;
    }
    if (finding.facts.length) {
      bugs.push(bugItem(known.name, version, bug, finding));
      continue;
    }
    const key = finding.status + finding.reason;
    if (!quiet.has(key)) quiet.set(key, { ...finding, links: [] });
    quiet.get(key).links.push(caseLink(known.name, bug.id, version));
  }
  const others = [...quiet.values()].map(({ status, reason, links }) => {
    const why = reason && element("div", { className: "advice" }, reason);
    return element("li", {}, element("div", {}, tagOf(status), " ", ...joined(links)), why);
  });
  const statuses = [...quiet.values()].map((group) => group.status);
  return card(
    answer.status,
    `${known.name} ${version}: ${answer.totals}`,
    answer.upgrade && paragraph(element("b", {}, answer.upgrade)),
    hidden > 0 && paragraph(`Your filters leave ${bugs.length} of its bugs, and hide ${hidden}.`),
    element("ul", {}, ...bugs, ...others),
    statuses.includes("not tested") && notClear(),
    statuses.includes("clear") && paragraph("Clear means clear of the known cases, not free of bugs."),
  );
}

function releaseList(known, answers) {
  const items = answers.map(({ version, status, totals }) =>
    element("li", {}, releaseLink(known.name, version), " ", tagOf(status), " ", totals),
  );
  return element("ul", { className: "series" }, ...items);
}

function seriesAnswer(known, ask, answers) {
  return element(
    "section",
    { className: "answer" },
    element("h2", {}, `${known.name} ${ask.version}.x`),
    releaseList(known, [...answers].reverse()),
    paragraph("Choose a release for its bugs. One that is not listed was never run, and is not tested."),
  );
}

function neverRun(known, ask) {
  const unlabelled = { version: ask.version.split("+")[0] };
  const release = known.releases.find((each) => isExactly(unlabelled, each.version));
  if (release) {
    const link = releaseLink(known.name, release.version);
    return leftToAudit(`${known.name} ${ask.version}`, "This build may be other code than ", link, ". ");
  }
  const earlier = known.releases.filter((each) => isBefore(each.version, ask.version));
  const neighbours = [earlier.at(-1), known.releases[earlier.length]].filter(Boolean);
  const advice = paragraph(command("distrepro audit"), " takes it to have the bugs of its neighbours:");
  const heading = `${known.name} ${ask.version} was never run`;
  return card("not tested", heading, neighbours.length > 0 && advice, releaseList(known, neighbours), notClear());
}

function leftToAudit(heading, ...why) {
  const advice = paragraph(...why, command("distrepro audit"), " judges such a pin in a requirements file.");
  return card("not looked up", heading, advice);
}

function answersTo(ask, isWanted) {
  if (ask.isRange) {
    return [leftToAudit(ask.name + ask.operator + ask.version, "This page looks up releases, not ranges. ")];
  }
  const cards = [];
  const without = [];
  for (const known of AUDIT.packages.filter((each) => isAbout(ask, each.name))) {
    const found = known.releases.filter((each) => takesIn(ask, each.version));
    const own = found.find((each) => each.version === ask.version);
    const single = own ?? (found.length === 1 && isExactly(ask, found[0].version) && found[0]);
    if (single) cards.push(fullAnswer(known, single.version, single, isWanted));
    if (found.length > (single ? 1 : 0)) cards.push(seriesAnswer(known, ask, found));
    if (!found.length && ask.name) cards.push(neverRun(known, ask));
    if (!found.length && !ask.name) without.push(known.name);
  }
  if (!cards.length) {
    const names = AUDIT.packages.map((each) => each.name).join(", ");
    const why = ask.name
      ? `This report has no package named ${ask.name}. Did you mean one of these? ${names}.`
      : "No package here was run on a release of that number. Name the package, to see its neighbours.";
    return [card("not looked up", `${ask.name} ${ask.version}`.trim(), paragraph(why))];
  }
  if (!without.length) return cards;
  return [...cards, paragraph(`Never run on ${ask.version}, and so not tested: ${without.join(", ")}.`)];
}

// The filters narrow an answer's list. Its heading counts all, since a part could look clean.
function showAnswers({ asked, lacksVersion }, isWanted) {
  const answers = asked.flatMap((ask) => answersTo(ask, isWanted));
  if (lacksVersion && !asked.length) {
    answers.push(paragraph("Which release? Add its number. Below are the cases that match those words."));
  }
  byId("answers").replaceChildren(...answers);
  show(byId("answers"), answers.length > 0);
}

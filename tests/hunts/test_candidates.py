"""Each entry of a hunt's candidates.toml still fails on the release that it names, and is known again."""

import pytest

from distrepro.grouping import grouped
from distrepro.hunting.catalog import load_hunts
from distrepro.hunting.space import Space

LEADS = {
    (hunt.name, release): leads
    for hunt in load_hunts().values()
    for release, leads in grouped(hunt.leads, lambda lead: lead.release).items()
}


@pytest.mark.releases
@pytest.mark.parametrize(("name", "release"), LEADS)
def test_each_example_fails_with_its_own_trigger_and_symptom(runner_of, name, release):
    runner, wrong = runner_of(name, release), {}
    space = Space(runner.space)
    for lead in LEADS[name, release]:
        for option, values in lead.needs.items():
            for value in values:
                space.checked({option: value})
        outcome = runner.run(space.checked(lead.example), 30)
        is_known = lead.has_trigger(outcome.options, space.options) and lead.has_symptom(outcome, outcome)
        # Where it does not show, its example may go on to another bug.
        if not is_known and not (lead.sometimes and outcome.kind in ("passed", "silent")):
            wrong[lead.what] = outcome.detail or outcome.kind
    runner.close()
    assert wrong == {}

from distrepro.audit.for_vet import known_bugs
from distrepro.cases.catalog import load_catalog


def test_an_upgrade_goes_past_the_releases_that_bring_another_silent_bug():
    bug = next(each for each in known_bugs(load_catalog()) if each.id == "deepspeed-7837")
    assert bug.clear["0.18.6"]
    assert bug.cure("0.18.0") == "0.19.0"
    assert bug.cure("no version") is None

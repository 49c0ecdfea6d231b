import pytest

LONG = "9" * 5000
FILES = [
    ("requirements.txt", "deepspeed=={}"),
    ("requirements.txt", "deepspeed>=0.{}"),
    ("requirements.txt", "deepspeed~=0.19.post{}"),
    ("requirements.txt", "deepspeed<${{LONG}}"),
    ("requirements.txt", "./deepspeed-{}-py3-none-any.whl"),
    ("pyproject.toml", '[project]\ndependencies = ["deepspeed!={}.*"]'),
    ("pyproject.toml", '[tool.poetry.dependencies]\ndeepspeed = ">={}"'),
    ("environment.yml", "dependencies:\n- deepspeed>={}"),
    ("list.txt", "Package Version\ndeepspeed {}"),
    ("list.json", '[{{"name": "deepspeed", "version": "{}"}}]'),
    ("uv.lock", 'version = 1\n[[package]]\nname = "deepspeed"\nversion = "{}"'),
    ("uv.lock", "version = {}\npackage = []"),
    ("uv.lock", "version = 0x{}\npackage = []"),
]


@pytest.mark.parametrize(("name", "text"), FILES)
@pytest.mark.usefixtures("own_catalog")
def test_a_number_of_5000_digits_gets_a_short_message(audit, write, monkeypatch, name, text):
    monkeypatch.setenv("LONG", LONG)
    outcome = audit(write(name, text.format(LONG)))
    assert (outcome.exit_code, name in outcome.output, LONG[:200] in outcome.output) == (2, True, False)

from pathlib import Path

import pytest
from packaging.version import Version

from distrepro.audit.pins import read_pins

FILES = Path(__file__).with_name("files")
RELEASES = ["0.0.3", "0.0.4", "0.18.9", "0.19.0", "0.19.5", "0.19.6", "0.20.0", "1.0.0", "1.10.0", "2.0.0"]
UV = 'version = 1\n[[package]]\nname = "deepspeed"\nversion = "0.19.6"\n'
POETRY = '[[package]]\nname = "DeepSpeed"\nversion = "0.19.6"\n{}\n[metadata]\nlock-version = "2.1"\n'
PDM = '[metadata]\nlock_version = "4.5.0"\n[[package]]\nname = "deepspeed"\nversion = "0.19.6"\n'
WHEEL = "deepspeed-0.19.6-py3-none-any.whl"
CONDA_LIST = (
    "# packages in environment at /opt/env:\n#\n# Name  Version  Build  Channel\ntzdata  2025b  h_0\n"
)
PYLOCK = 'lock-version = "1.0"\n[[packages]]\nname = "deepspeed"\n'


def allowed(pin):
    return " ".join(version for version in RELEASES if pin.allows(Version(version)))


@pytest.mark.parametrize("saved_as", ["it is", "renamed, by PowerShell"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("uv.lock", ["0.19.5", "0.19.6"]),
        ("pylock.toml", ["0.19.5", "0.19.6"]),
        ("uv-export.txt", ["0.19.5", "0.19.6"]),
        ("pylock.pip.toml", ["0.19.5"]),
        ("poetry.lock", ["0.19.5"]),
        ("pip-freeze.txt", ["0.19.5"]),
        ("pip-list.txt", ["0.19.5"]),
        ("pip-list.json", ["0.19.5"]),
        ("pip-list-outdated.txt", ["0.19.5"]),
    ],
)
def test_files_that_the_real_tools_wrote(deepspeed_in, name, expected, saved_as):
    text = (FILES / name).read_text()
    if saved_as == "it is":
        assert deepspeed_in(name, text) == expected
    else:
        assert deepspeed_in("pins", text.replace("\n", "\r\n").encode("utf-16")) == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("uv.lock", UV + 'source = { git = "https://example.org/x#ab" }', "unreleased"),
        ("uv.lock", UV + 'source = { editable = "../x" }', "unreleased"),
        ("uv.lock", UV + 'source = { path = "deepspeed-0.19.6-py3-none-any.whl" }', "0.19.6"),
        ("poetry.lock", POETRY.format(""), "0.19.6"),
        ("poetry.lock", POETRY.format('markers = {main = "a", dev = "b"}'), "0.19.6"),
        ("poetry.lock", POETRY.format('[package.source]\ntype = "git"'), "unreleased"),
        ("pylock.toml", PYLOCK + 'version = "0.19.6"\nvcs = { type = "git" }', "unreleased"),
        ("pylock.toml", PYLOCK + 'directory = { path = "x" }', "unreleased"),
        ("pylock.toml", PYLOCK, "unreleased"),
        ("pylock.toml", PYLOCK + f'wheels = [{{ url = "https://example.org/{WHEEL}?a=b/c" }}]', "0.19.6"),
        (
            "pylock.toml",
            PYLOCK + f'wheels = [{{ name = "{WHEEL}", url = "https://example.org/1" }}]',
            "0.19.6",
        ),
        ("pylock.toml", PYLOCK + 'sdist = { path = "in/deepspeed-0.19.6.tar.gz" }', "0.19.6"),
        ("pylock.toml", PYLOCK + f'archive = {{ path = "{WHEEL}" }}', "0.19.6"),
        ("pylock.toml", PYLOCK + 'archive = { path = "deepspeed-0.19.6.tar.gz" }', "unreleased"),
        ("pdm.lock", PDM, "0.19.6"),
        ("pdm.lock", PDM + PDM.partition('0"')[2] + 'extras = ["sd"]', "0.19.6"),
        ("pdm.lock", PDM + 'git = "https://example.org/fork"\nrevision = "ab"', "unreleased"),
        ("pdm.lock", PDM + 'editable = true\npath = "../fork"', "unreleased"),
        ("pdm.lock", PDM + 'url = "https://example.org/main.zip"', "unreleased"),
        ("pdm.lock", PDM + f'url = "https://example.org/{WHEEL}"', "0.19.6"),
        ("export.txt", "jpeg=9e=h_1\ndeepspeed=0.19.6=pypi_0", "0.19.6"),
        ("export.txt", "deepspeed=0.19.6=dev_0", "unreleased"),
        ("explicit.txt", "@EXPLICIT\nhttps://example.org/noarch/deepspeed-0.19.6-cpu_0.conda#ab12", "0.19.6"),
        ("list.txt", CONDA_LIST + "deepspeed  0.19.6  cpu_py311h_0  conda-forge", "0.19.6"),
        ("list.txt", CONDA_LIST + "deepspeed  0.19.6  dev_0  <develop>", "unreleased"),
        ("l.txt", "\x1b[1mPackage\xa0Version\x1b[0m\ndeepspeed\xa00.19.6", "0.19.6"),
        ("requirements.lock", "deepspeed==0.19.6", "0.19.6"),
        (
            "l.json",
            '[{"name": "deepspeed", "version": "1", "editable_project_location": "/x"}]',
            "unreleased",
        ),
        (
            "l.txt",
            "Package Version Editable project location\n--- --- ---\ndeepspeed 0.19.6 /x",
            "unreleased",
        ),
        ("l.txt", "Package Version Editable project location\n--- --- ---\ndeepspeed 0.19.6", "0.19.6"),
        (
            "l.txt",
            "Package   Version Editable project location Location\n"
            "deepspeed 0.19.6                            /site-packages",
            "0.19.6",
        ),
        (
            "l.txt",
            "Using Python 3.12.1 environment at: v\nPackage Version\n---- ----\n-umpy 1.0\n"
            "deepspeed 0.19.6\n\n[notice] To update, run: pip install --upgrade pip",
            "0.19.6",
        ),
    ],
)
def test_only_what_came_from_an_index_or_a_wheel_is_a_release(deepspeed_in, name, text, expected):
    assert deepspeed_in(name, text) == [expected]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[project]\ndependencies = ["DeepSpeed[sd]==0.19.5"]', ["0.19.5"]),
        ('[project.optional-dependencies]\na = ["deepspeed<1"]\nb = ["deepspeed>2"]', ["<1", ">2"]),
        (
            '[project]\ndependencies = ["deepspeed>1"]\noptional-dependencies.a = ["deepspeed<2"]',
            [">1", ">1,<2"],
        ),
        ('[dependency-groups]\na = ["deepspeed==1"]\nb = [{include-group = "a"}]', ["1"]),
        ('[project]\ndependencies = ["deepspeed==2"]\n[dependency-groups]\na = ["deepspeed<3"]', ["2", "<3"]),
        (
            '[project]\ndependencies = ["deepspeed"]\n[tool.uv]\nconstraint-dependencies = ["deepspeed==1"]',
            ["1"],
        ),
        (
            '[project]\ndependencies = ["deepspeed==2"]\n[tool.uv]\noverride-dependencies = ["deepspeed==1"]',
            ["2", "1"],
        ),
        (
            '[project]\ndependencies = ["deepspeed==2"]\n[tool.uv.sources]\ndeepspeed = {git = "x"}',
            ["unreleased"],
        ),
        (
            '[dependency-groups]\na = ["deepspeed==2"]\n[tool.uv.sources]\ndeepspeed = {git = "x"}',
            ["unreleased"],
        ),
        ('[project]\ndependencies = ["deepspeed==2"]\n[tool.uv.sources]\ndeepspeed = {index = "x"}', ["2"]),
        ('[tool.poetry.dependencies]\npython = "^3.11"\ndeepspeed = "0.19.5"', ["0.19.5"]),
        ('[tool.poetry.group.a.dependencies]\ndeepspeed = {git = "x"}', ["unreleased"]),
        (
            '[tool.poetry.dependencies]\ndeepspeed = [{version = "1", python = "<3.12"}, {version = "^2", '
            'python = ">=3.12"}]',
            ["1", "^2"],
        ),
        (
            '[tool.poetry.dependencies]\ndeepspeed = [{version = "1", source = "a"}, {version = "^2"}]',
            ["1", "^2"],
        ),
        ('[tool.pdm.dev-dependencies]\na = ["-e file:///x#egg=deepspeed"]', ["unreleased"]),
        (
            '[project]\ndynamic = ["dependencies"]\n'
            '[tool.setuptools.dynamic]\ndependencies = {file = "in.txt"}',
            ["0.19.4"],
        ),
    ],
)
def test_pyproject(deepspeed_in, write, text, expected):
    write("in.txt", "deepspeed==0.19.4")
    assert deepspeed_in("pyproject.toml", text) == expected


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ("^0.19.5", "0.19.5 0.19.6"),
        ("^0.0.3", "0.0.3"),
        ("^0.0", "0.0.3 0.0.4"),
        ("^1.0", "1.0.0 1.10.0"),
        ("~1.0", "1.0.0"),
        ("~1", "1.0.0 1.10.0"),
        ("~=1.0", "1.0.0 1.10.0"),
        ("~=1", "1.0.0 1.10.0"),
        (">=1.*", "1.0.0 1.10.0 2.0.0"),
        ("0.19", "0.19.0"),
        ("0.19.x", "0.19.0 0.19.5 0.19.6"),
        (">= 0.19.5 < 0.20", "0.19.5 0.19.6"),
        ("<0.0.4 || >1.10, != 3", "0.0.3 2.0.0"),
        ("*", " ".join(RELEASES)),
    ],
)
def test_poetry_constraints(write, constraint, expected):
    [pin] = read_pins(write("pyproject.toml", f'[tool.poetry.dependencies]\ndeepspeed = "{constraint}"'))
    assert allowed(pin) == expected


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("deepspeed=0.19.5", "0.19.5"),
        ("deepspeed=0.19", "0.19.0 0.19.5 0.19.6"),
        ("deepspeed==0.19", "0.19.0"),
        ("deepspeed 0.19", "0.19.0"),
        ("deepspeed 0.19.*", "0.19.0 0.19.5 0.19.6"),
        ("deepspeed=1.10", "1.10.0"),
        ("deepspeed=0.19.5=cpu_py312h_0", "0.19.5"),
        ("deepspeed=0.19=cpu*", "0.19.0"),
        ("deepspeed=0.19.*=cpu*", "0.19.0 0.19.5 0.19.6"),
        ("conda-forge/linux-64::DeepSpeed 0.19.5 cpu*", "0.19.5"),
        ("deepspeed >= 0.19.5 , <0.20", "0.19.5 0.19.6"),
        ("deepspeed>1.*", "1.0.0 1.10.0 2.0.0"),
        ("deepspeed 0.0.3|>=2", "0.0.3 2.0.0"),
        ("deepspeed[version='>=0.19.5,<0.20',build=cpu*]", "0.19.5 0.19.6"),
        ("deepspeed=*=cpu*", " ".join(RELEASES)),
        ("deepspeed", " ".join(RELEASES)),
    ],
)
def test_conda_specs(write, spec, expected):
    _, pin = read_pins(write("environment.yml", f"dependencies:\n  - jpeg=9e=h_1\n  - {spec}"))
    assert (pin.package, pin.where, allowed(pin)) == ("deepspeed", "environment.yml:3", expected)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("environment.yml", "dependencies:\n- pytorch::pytorch=2.6.0\n- pytorch-gpu"),
        ("environment.yml", "dependencies:\n- pytorch-cpu 2.6.0"),
        ("export.txt", "pytorch=2.6.0=py3.11_cuda12.4_cudnn9.1.0_0"),
        (
            "explicit.txt",
            "@EXPLICIT\nhttps://example.org/linux-64/pytorch-2.6.0-cpu_mkl_py311_h0_100.tar.bz2",
        ),
    ],
)
def test_condas_pytorch_is_torch(write, name, text):
    assert [(pin.package, str(pin.exact)) for pin in read_pins(write(name, text))] == [("torch", "2.6.0")]


def test_a_selector_is_the_pins_condition(write):
    [pin] = read_pins(write("environment.yml", "dependencies:\n- sel(linux): jax=0.4.34"))
    assert (pin.package, str(pin.exact), pin.condition) == ("jax", "0.4.34", "sel(linux)")


def test_conda_reads_its_pip_list_as_a_requirements_file(deepspeed_in, write):
    write("env/more.txt", "deepspeed==0.19.4")
    text = "dependencies:\n- deepspeed=0.19.6\n- pip:\n  - --pre\n  - -r more.txt\n  - deepspeed==0.19.5"
    assert deepspeed_in("env/environment.yaml", text) == ["0.19.6", "0.19.4", "0.19.5"]


def test_yaml_aliases_do_not_multiply_the_work(write):
    text = "a: &a [x, y]\ndependencies:\n" + "- pip: *a\n" * 50
    assert [pin.package for pin in read_pins(write("environment.yml", text))] == ["x", "y"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("uv.lock", UV[:-5], "cut short or is not valid TOML"),
        ("uv.lock", "", "is empty"),
        ("uv.lock", UV.replace("version = 1", "version = 2"), "lock format 2"),
        ("uv.lock", "version = 1\npackage = [1]", "package 1 must be a table"),
        ("uv.lock", UV.replace("deepspeed", "deep speed"), "expected a package's name"),
        ("r.txt", "# a failed export", "the files name no package"),
        ("poetry.lock", POETRY.partition("{")[0], "is cut short"),
        ("pdm.lock", PDM.replace("4.5.0", "5.0.0"), "lock format 5.0.0"),
        ("explicit.txt", "@EXPLICIT\nhttps://example.org/deepspeed-0.19", "explicit.txt:2: cannot read"),
        ("r.txt", "numpy=2.0=h_0\n-r more.txt", "r.txt:2: cannot read"),
        ("r.txt", "deepspeed=0.19.6", "r.txt:1: cannot read"),
        ("pylock.toml", 'lock-version = "2.0"', "lock format 2.0"),
        ("pyproject.toml", '[project]\ndependencies = "deepspeed"', "project.dependencies must be a list"),
        ("pyproject.toml", '[project]\ndynamic = ["dependencies"]', "leaves its dependencies to the build"),
        ("pyproject.toml", '[tool.poetry.dependencies]\ndeepspeed = "^x"', "cannot read `deepspeed = ^x`"),
        ("Pipfile.lock", '{"default": {}}', "not what `pip list --format json` prints"),
        ("l.json", '[{"name": "deepspeed", "ver', "cut short"),
        ("l.txt", "Package Version\n--- ---\ndeepspeed", "l.txt:3: cannot read"),
        ("e.yml", "dependencies: [", "not valid YAML"),
        ("e.yml", "jobs: {}", "expected a conda environment"),
        ("e.yml", "dependencies:\n- deepspeed: 0.19.5", "e.yml:2: expected"),
        pytest.param("e.yml", "dependencies: " + "[" * 600, "not valid YAML", id="deep"),
        pytest.param("e.yml", "#" * (2**20 + 1), "limit of 1 MiB", id="large"),
    ],
)
@pytest.mark.usefixtures("own_catalog")
def test_bad_files_are_refused(write, audit, name, text, message):
    outcome = audit(write(name, text))
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr

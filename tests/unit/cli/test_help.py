"""The layout of --help, and the hints for names that other software gives to psim's options."""

import re
from pathlib import Path

import pytest

import perceptron_sim
from perceptron_sim.cli import psim as command_group
from perceptron_sim.config.option_parsing import parse_options
from perceptron_sim.config.options import OPTIONS, ParsedOptions, format_flag
from perceptron_sim.config.resolution import resolve_configuration
from perceptron_sim.config.scenarios import SCENARIOS
from perceptron_sim.config.synonyms import OPTION_MEANINGS, OPTIONS_BY_SYNONYM
from perceptron_sim.model.parts import PARAMETERS

SYNONYM_CASES = [
    ("lr", ["rate"]),
    ("learning_rate", ["rate"]),
    ("runs", ["students"]),
    ("trials", ["students"]),
    ("noise", ["lam", "omega", "sigma"]),
    ("weight_decay", ["decay"]),
    ("batch_size", ["batch"]),
    ("dim", ["n"]),
    ("hidden", ["units", "teacher_units"]),
    ("epochs", ["alpha_max", "training_set"]),
    ("gpu", ["device"]),
]


def parse_help_sections(help_text):
    """Return the long flags under each section title, in the order of the help."""
    sections = re.findall(r"^(\S.*):\n((?:  .*\n)+)", help_text, re.M)
    return {title: re.findall(r"^  (?:-\w, )?(--[\w-]+)", body, re.M) for title, body in sections}


def parse_proposed_names(message):
    """Return the names that a hint proposes, each of which must be followed by an explanation."""
    return re.findall(r"(?:did you mean|\),|\) or) ([\w-]+) \(", message)


@pytest.mark.parametrize("command", ["run", "theory", *SCENARIOS])
def test_help_opens_with_ten_options_and_groups_the_others(psim, command):
    sections = parse_help_sections(psim(f"{command} --help").stdout)
    assert next(iter(sections)) == "Main options"
    assert len(sections["Main options"]) == 10
    assert {"Teacher and noise", "Inputs", "Student and learning"} < {*sections}
    listed_flags = [flag for flags in sections.values() for flag in flags]
    expected_flags = [format_flag(flag.name) for flag in command_group.commands[command].params]
    assert sorted(listed_flags) == sorted([*expected_flags, "--help"])


@pytest.mark.parametrize(
    ("command", "expected_flags"),
    [
        ("output-noise", {"--lam"}),
        ("weight-noise", {"--omega"}),
        ("clustered", {"--rho", "--eta"}),
        ("adaptive", {"--lam", "--adapt-rate"}),
        ("regression", {"--sigma", "--rate"}),
        ("committee", {"--units", "--teacher-units"}),
        ("multiclass", {"--clusters"}),
        ("data", {"--data"}),
        ("run", {"--scenario"}),
        ("theory", {"--scenario"}),
        ("tune", {"--over", "--at"}),
        ("submit", {"--shards"}),
    ],
)
def test_main_options_are_specific_to_the_command(psim, command, expected_flags):
    main_flags = parse_help_sections(psim(f"{command} --help").stdout)["Main options"]
    assert expected_flags | {"--output"} <= {*main_flags}


@pytest.mark.parametrize("name", SCENARIOS)
def test_help_describes_the_scenario(psim, name):
    scenario = SCENARIOS[name]
    introduction = psim(f"{name} --help").stdout.partition("Main options:")[0]
    assert re.sub(r"\s", "", scenario.description) in re.sub(r"\s", "", introduction)
    for command_line in ("--help", "run --help", "theory --help"):
        assert scenario.summary in psim(command_line).stdout


def test_no_command_summary_is_truncated(psim):
    assert "..." not in psim("--help").stdout.partition("Commands:")[2]


@pytest.mark.parametrize(("synonym", "expected_names"), SYNONYM_CASES)
def test_synonym_flag_is_rejected_with_a_hint(psim, synonym, expected_names):
    flag = format_flag(synonym)
    for arguments in (f"{flag} 1", f"{flag}=1", flag):
        message = psim(f"committee {arguments}", code=2).stderr
        assert f"unknown option {flag};" in message
        assert parse_proposed_names(message) == [*map(format_flag, expected_names)]
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(("synonym", "expected_names"), SYNONYM_CASES)
def test_synonym_key_and_keyword_are_rejected_with_a_hint(psim, synonym, expected_names):
    Path("config.toml").write_text(f"{synonym} = 1")
    message = psim("committee --config config.toml", code=2).stderr
    assert parse_proposed_names(message) == expected_names
    with pytest.raises(perceptron_sim.BadInput) as error:
        perceptron_sim.simulate(scenario="committee", **{synonym: 1})
    assert parse_proposed_names(str(error.value)) == expected_names


@pytest.mark.parametrize(
    ("command_line", "expected_names"),
    [
        ("committee --sweep lr=1,2", ["rate"]),
        ("committee --sweep Learning-Rate=1,2", ["rate"]),
        ("committee --sweep noise=0,0.1", ["lam", "omega", "sigma"]),
        ("committee --schedule lr=0:1,5:0.1", ["rate"]),
        ("committee --set lr=1", ["--rate"]),
        ("theory --scenario committee --lr 1", ["--rate"]),
        ("tune --scenario committee --over lr=0.1:1 --at 1", ["rate"]),
        ("submit --scenario committee --runs 5", ["--students"]),
    ],
)
def test_synonym_gets_a_hint_in_tables_and_in_every_command(psim, command_line, expected_names):
    assert parse_proposed_names(psim(command_line, code=2).stderr) == expected_names


def test_hint_reports_that_option_cannot_be_swept(psim):
    message = psim("committee --sweep runs=1,2", code=2).stderr
    assert "--students" in message and "cannot be swept" in message


def test_hint_proposes_only_options_of_the_command(psim):
    assert "--students" not in psim("theory --runs 5", code=2).stderr


def test_synonym_remains_valid_as_a_rule_parameter():
    def scaled_hebb(lr=1.0):
        return lr

    options = {"scenario": "clustered", "rule": scaled_hebb}
    configuration = resolve_configuration(parse_options(options | {"sweep": {"lr": [1, 2]}}))
    assert configuration.sweep_axes == {"lr": [1, 2]}
    with pytest.raises(perceptron_sim.BadInput, match=r"did you mean rate.*set=\{'lr'"):
        parse_options(options | {"lr": 2})


def test_synonym_table_matches_the_options():
    assert OPTIONS_BY_SYNONYM.keys().isdisjoint(OPTIONS)
    proposed_names = {name for names in OPTIONS_BY_SYNONYM.values() for name in names}
    assert proposed_names == OPTION_MEANINGS.keys() <= OPTIONS.keys()


def test_parsed_options_declares_every_non_model_option():
    declared_names = ParsedOptions.__annotations__.keys()
    # Parsing moves lam_schedule into the table `schedule`.
    assert OPTIONS.keys() - PARAMETERS.keys() - declared_names == {"lam_schedule"}
    assert declared_names - OPTIONS.keys() == {"stored_release", "stored_data_hash"}


def test_range_of_names_is_rejected(psim):
    message = psim("clustered --sweep inputs=binary:gaussian:2", code=2).stderr
    assert "range between two numbers" in message

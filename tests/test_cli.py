import inspect
import re
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import torch
import yaml
from kit import QUIET, Classifier, alerts, classification, only
from lightning.pytorch.cli import LightningCLI

from lightning_gradguard import Check, GradGuard, GradGuardError

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "configs"

pytestmark = pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")


def defaults(owner):
    return {name: parameter.default for name, parameter in inspect.signature(owner).parameters.items()}


CHECKS = {
    name: get_args(hint)[0]
    for name, hint in get_type_hints(GradGuard.__init__).items()
    if bool in get_args(hint) and issubclass(get_args(hint)[0], Check)
}
# Dotted as on the command line. Read from the signatures, so that a new setting is tested without being listed.
DEFAULTS = {
    **{name: value for name, value in defaults(GradGuard).items() if name not in CHECKS},
    **{f"{check}.{name}": value for check, kind in CHECKS.items() for name, value in defaults(kind).items()},
}
WORDS = {
    "ignore": ["constant-loss", "*.bias", "wrong-gradient:head"],
    "action": "stop",
    "action_on": "warning",
    "constant_loss.monitor": "train_accuracy",
    "gradcheck.modules": ["encoder", "head*"],
    "gradcheck.every_n_steps": 300,
    "gradcheck.second_order": True,
    "batch_mixing.every_n_steps": 400,
}


class CountsBatches(Check):
    def __init__(self, *, first: int = 0):
        self.count = first

    def examine(self, window):
        self.count += len(window.norms)


class Healthy(Classifier):
    def train_dataloader(self):
        return classification()


class UnusedLayer(Healthy):
    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Linear(2, 2)


def launch(*arguments, model=Healthy):
    return LightningCLI(
        model,
        args=[str(argument) for argument in arguments],
        run=False,
        seed_everything_default=0,
        save_config_callback=None,
        trainer_defaults={**QUIET, "max_steps": 70},
    )


def guard_of(cli):
    return only([callback for callback in cli.trainer.callbacks if isinstance(callback, GradGuard)])


def train(*arguments, model=Healthy):
    cli = launch(*arguments, model=model)
    cli.trainer.fit(cli.model)
    return guard_of(cli)


def in_yaml(settings):
    nested = {}
    for dotted, value in settings.items():
        check, _, name = dotted.rpartition(".")
        (nested.setdefault(check, {}) if check else nested)[name] = value
    guard = {"class_path": "lightning_gradguard.GradGuard", "init_args": nested}
    Path("guard.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": [guard]}}))
    return ["--config", "guard.yaml"]


def on_command_line(settings):
    flags = [f"--trainer.callbacks.{name}={as_typed(value)}" for name, value in settings.items()]
    return ["--trainer.callbacks+=lightning_gradguard.GradGuard", *flags]


def as_typed(value):
    return yaml.safe_dump(value, default_flow_style=True, width=1000).splitlines()[0]


def in_effect(guard):
    """The settings that a guard really holds, named as in DEFAULTS."""
    settings = {
        name: getattr(guard._options(), name) for name in DEFAULTS if "." not in name and name != "extra_checks"
    }
    settings["ignore"] = [entry.text for entry in settings["ignore"]]
    for check in guard._checks():
        for argument, kind in CHECKS.items():
            if type(check) is kind:
                settings.update({f"{argument}.{name}": getattr(check, name) for name in defaults(kind)})
    return {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}


def everything_changed():
    changed = dict(WORDS)
    for name, default in DEFAULTS.items():
        if isinstance(default, int | float):
            changed[name] = not default if isinstance(default, bool) else default * 2
    assert {*changed, "extra_checks"} == set(DEFAULTS), "add a value for the new setting to WORDS"
    return changed


either_way = pytest.mark.parametrize("given", [in_yaml, on_command_line])


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_each_config_is_quiet_on_healthy_training(config):
    assert alerts(train("--config", config)) == []


@pytest.mark.parametrize("config", ["minimal.yaml", "commented.yaml"])
def test_the_lenient_configs_report_and_train_on(config):
    assert only(alerts(train("--config", CONFIGS / config, model=UnusedLayer))).code == "no-gradient"


def test_the_strict_config_raises_on_a_warning():
    with pytest.raises(GradGuardError) as raised:
        train("--config", CONFIGS / "strict.yaml", model=UnusedLayer)
    assert only(raised.value.findings).severity == "warning"


def test_the_commented_config_lists_every_setting_at_its_default():
    written = only(yaml.safe_load((CONFIGS / "commented.yaml").read_text())["trainer"]["callbacks"])["init_args"]
    for check in CHECKS:
        mapping = written.pop(check)
        written.update({} if mapping is True else {f"{check}.{name}": value for name, value in mapping.items()})
    assert written == {name: list(value) if value == () else value for name, value in DEFAULTS.items()}


def test_the_configuration_page_has_a_row_for_every_setting():
    page = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert [name for name in [*CHECKS, *DEFAULTS] if f"\n| `{name}` |" not in page] == []


@either_way
def test_every_setting_arrives(given):
    settings = everything_changed()
    assert in_effect(guard_of(launch(*given(settings)))) == settings


@either_way
@pytest.mark.parametrize("check", CHECKS)
def test_false_switches_off_that_check_alone(given, check):
    running = {type(member) for member in guard_of(launch(*given({check: False})))._checks()}
    assert set(CHECKS.values()) - running == {CHECKS[check]}


@either_way
@pytest.mark.parametrize("modules", [["encoder"], "encoder"])
def test_a_plain_mapping_chooses_the_modules_to_probe(given, modules):
    guard = train(*given({"gradcheck": {"modules": modules}}), "--trainer.max_steps=2")
    assert [(probe.subject, probe.verdict) for probe in guard.probes] == [("encoder", "passed")]


@either_way
def test_a_bare_string_is_one_ignore_entry(given):
    guard = train(*given({"ignore": "spare"}), model=UnusedLayer)
    assert in_effect(guard)["ignore"] == ["spare"]
    assert alerts(guard) == []


@either_way
def test_a_users_own_check_runs(given):
    own = {"class_path": f"{__name__}.CountsBatches", "init_args": {"first": 100}}
    guard = train(*given({"extra_checks": [own]}), "--trainer.max_steps=3")
    assert only([check for check in guard._checks() if isinstance(check, CountsBatches)]).count == 103


def test_a_check_is_a_callback_of_its_own():
    arguments = ["--trainer.callbacks+=lightning_gradguard.MissingGradients", "--trainer.callbacks.patience=5"]
    cli = launch(*arguments, "--trainer.max_steps=30", model=UnusedLayer)
    cli.trainer.fit(cli.model)
    assert only(alerts(only(cli.trainer.callbacks))).code == "no-gradient"


def test_the_command_line_changes_one_setting_of_a_file_and_keeps_the_rest():
    strict = ["--config", CONFIGS / "strict.yaml"]
    changed = guard_of(launch(*strict, "--trainer.callbacks.gradcheck.every_n_steps=7"))
    assert in_effect(changed) == {**in_effect(guard_of(launch(*strict))), "gradcheck.every_n_steps": 7}


@pytest.mark.parametrize("settings", [{}, {"histograms": False, "ignore": "head"}, everything_changed()])
def test_print_config_round_trips(settings, capsys):
    expected = in_effect(guard_of(launch(*in_yaml(settings))))
    with pytest.raises(SystemExit, match="0"):
        launch(*in_yaml(settings), "--print_config")
    Path("printed.yaml").write_text(capsys.readouterr().out)
    assert in_effect(guard_of(launch("--config", "printed.yaml"))) == expected


@either_way
@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("every_n_steps", 0),
        ("histograms.every_n_steps", -5),
        ("gradcheck.max_seconds", 0),
        ("stale_weights.patience", "soon"),
        ("gradcheck.moduls", ["encoder"]),
        ("action", "explode"),
        ("ignore", ["no-gradients"]),
    ],
)
def test_a_bad_value_is_refused_by_name_before_training(given, setting, value, capsys):
    with pytest.raises((SystemExit, ValueError)) as raised:
        launch(*given({setting: value}))
    message = str(raised.value) + capsys.readouterr().err.partition("error:")[2]
    # The parser also echoes its input, which holds the name whatever went wrong.
    complaints = re.sub(r"Given value.*", "", message)
    assert re.search(rf"[`'\"]{setting.rpartition('.')[2]}[`'\"]", complaints), message


def test_a_misspelt_module_is_refused_with_a_suggestion():
    cli = launch(*in_yaml({"gradcheck.modules": ["encodr"]}))
    with pytest.raises(ValueError, match=r"encodr.*`encoder`"):
        cli.trainer.fit(cli.model)
    assert cli.trainer.global_step == 0


TYPED = """\
trainer:
  callbacks:
    - class_path: lightning_gradguard.GradGuard
      init_args:
        constant_loss: {monitor: None, patience: 1e2}
        gradcheck:
          modules:
          every_n_steps: None
          second_order: none
          max_elements: 2e7
        batch_mixing:
        extra_checks:
        ignore: [0, head]
        action: Raise
        action_on: WARNING
"""


@pytest.mark.parametrize("by_the_cli", [True, False])
def test_settings_as_people_type_them_mean_what_clean_ones_do(by_the_cli):
    Path("typed.yaml").write_text(TYPED)
    arguments = only(yaml.safe_load(TYPED)["trainer"]["callbacks"])["init_args"]
    typed = guard_of(launch("--config", "typed.yaml")) if by_the_cli else GradGuard(**arguments)
    changed = {"constant_loss.patience": 100, "ignore": ["0", "head"], "action": "raise", "action_on": "warning"}
    assert repr(in_effect(typed)) == repr(in_effect(GradGuard()) | changed)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gradcheck": {"moduls": "head"}}, "`gradcheck` has no setting `moduls`; did you mean `modules`"),
        ({"histograms": {"every_n_steps": 2.5}}, "in `histograms`, `every_n_steps` must be a whole number"),
        ({"every_n_steps": "inf"}, "`every_n_steps` must be a whole number"),
    ],
)
def test_a_bad_value_in_a_mapping_is_named_with_its_check(settings, message):
    with pytest.raises(ValueError, match=message):
        GradGuard(**settings)

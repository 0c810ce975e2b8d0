import ast
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = "lightning_gradguard"

USERS_SCRIPT = """
import lightning_gradguard
from kit import Classifier, alerts, fit, only
from lightning_gradguard import *

model = Classifier()
model.configure_optimizers = Classifier().configure_optimizers
guard = GradGuard()
fit(model, guard)
print(lightning_gradguard.__file__)
print(only(alerts(guard)).code)
"""


def python(*arguments):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def normalized(distribution):
    return re.sub(r"[-_.]+", "-", distribution).lower()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder outside the checkout, with the wheel installed in it."""
    wheels, target = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("installed")
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    python("-m", "pip", "wheel", *offline, "--wheel-dir", wheels, ROOT)
    python("-m", "pip", "install", *offline, "--no-compile", "--target", target, *wheels.glob("*.whl"))
    return target


def test_the_wheel_holds_the_typed_package_and_nothing_else(installed):
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == [PACKAGE]
    assert (installed / PACKAGE / "py.typed").is_file()


def test_the_wheel_diagnoses_a_run_outside_the_checkout(installed, run_script):
    Path("train.py").write_text(USERS_SCRIPT)
    process = run_script("train.py", path=[installed, ROOT / "tests"])
    assert process.returncode == 0, process.stderr
    origin, code = process.stdout.splitlines()[-2:]
    assert Path(origin).is_relative_to(installed)
    assert code == "stale-weights"


def test_everything_that_the_package_imports_is_a_declared_dependency(installed):
    imported = set()
    for file in (installed / PACKAGE).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    (wheel,) = metadata.distributions(path=[str(installed)])
    declared = {normalized(re.match(r"[\w.-]+", line)[0]) for line in wheel.requires if "extra ==" not in line}
    providers = metadata.packages_distributions()
    foreign = imported - sys.stdlib_module_names - {PACKAGE, "annotationlib"}  # it came with Python 3.14
    assert {name for name in foreign if declared.isdisjoint(map(normalized, providers.get(name, [name])))} == set()


UNEDITED = """
import sys
import {package} as L
import torch

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        return self.second(self.first(batch).detach()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

L.Trainer(max_epochs=1, logger=False, accelerator="cpu").fit(Model(), iter(torch.randn(9, 4, 2)))
print(sorted(name for name in sys.modules if name.startswith("lightning_gradguard")))
"""


@pytest.mark.parametrize(("package", "value"), [("lightning", "1"), ("pytorch_lightning", "True"), ("lightning", "")])
def test_the_variable_adds_a_guard_to_a_script_that_has_none(installed, package, value, run_script):
    Path("train.py").write_text(UNEDITED.format(package=package))
    process = run_script("train.py", path=[installed], GRADGUARD=value)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("error[no-gradient]") == bool(value)
    assert value or process.stdout.splitlines()[-1] == str([PACKAGE, f"{PACKAGE}.entry_point"])

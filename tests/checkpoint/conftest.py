import json
import shutil

import pytest

from tests.checkpoint import reference
from tests.checkpoint.cases import CASES


class Models:
    """Tiny checkpoints by the name of a case or of a packed file, each written once."""

    def __init__(self, root):
        self.root = root
        self.logits = {}

    def __getitem__(self, name):
        folder = self.root / name
        if not folder.exists():
            if name in CASES:
                self.logits[name] = reference.write_case(CASES[name], folder)
            else:
                reference.write_packed(name, folder)
        return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture
def variant(models, tmp_path):
    """A copy of a model to damage, with changes to its config."""

    def copy(name, **changes):
        folder = shutil.copytree(models[name], tmp_path / f"copy{len(list(tmp_path.iterdir()))}")
        saved = json.loads((folder / "config.json").read_text())
        reference.write_config(folder, (CASES[name].config if name in CASES else saved) | changes)
        return folder

    return copy

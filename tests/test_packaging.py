import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_folder_of_source_is_in_the_wheel():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join((package, *source.parent.relative_to(ROOT / folder).parts))
        for package, folder in setuptools["package-dir"].items()
        for source in (ROOT / folder).rglob("*.py")
    }
    assert sorted(setuptools["packages"]) == sorted(found)

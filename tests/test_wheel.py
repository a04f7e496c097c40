"""What users install."""

import zipfile
from pathlib import Path

from hatchling.build import build_wheel

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_the_package(tmp_path, monkeypatch):
    """The page and the shapes are data, which an ignore rule could drop without any import failing."""
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "src/yoke").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert packed == {str(path.relative_to(ROOT / "src")) for path in files}
    assert {"yoke/server/static/index.html", "yoke/shapes/Tiny/config.json", "yoke/py.typed"} <= packed

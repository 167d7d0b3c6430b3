import pytest


@pytest.fixture(autouse=True)
def _in_a_folder_with_an_op_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.py").touch()

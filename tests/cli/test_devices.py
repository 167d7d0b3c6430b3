import json

from gpubench.model import BACKENDS
from tests.runner.rigs import command, rows_of, write_config


def test_each_backend_is_checked_or_explained_and_an_index_selects_its_device(tmp_path):
    done = command("devices", "--json", cwd=tmp_path)
    listing = json.loads(done.stdout)
    assert done.returncode == 0
    assert {each["backend"] for each in listing["devices"] + listing["unavailable"]} == {*BACKENDS}
    assert all(each["reason"] for each in listing["unavailable"])
    places = [(device["index"], device["backend"]) for device in listing["devices"]]
    assert len(set(places)) == len(places)

    second = [device for device in listing["devices"] if device["status"] == "ok"][:2][-1]
    config = write_config(tmp_path, backends=second["backend"])
    command("run", config, "--device", second["index"], "-o", "r.csv", cwd=tmp_path)
    (row,) = rows_of(tmp_path / "r.csv")
    assert (row["device"], row["device_type"]) == (second["name"], second["device_type"])

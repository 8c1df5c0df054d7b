import json

from gpuloader import _runtime
from gpuloader._cli import main


def test_every_executor_and_home_passes(device, capsys):
    assert main(["doctor", "--json"]) == 0
    checks = json.loads(capsys.readouterr().out)["checks"]
    done = {(check["executor"], check["home"]) for check in checks if check["device"] == str(device)}
    names = ["cuda", "torch"] if _runtime.has_cupy() else ["torch"]
    assert done == {(name, home) for name in names for home in ("device", "pinned", "host")}

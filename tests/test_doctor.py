from gpuloader._tools.cli import main


def test_it_reports_versions_executors_and_checks(capsys):
    assert main(["doctor"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["cpu", "torch", "host", "ok"] in lines
    assert ["Every", "check", "passed."] in lines
    assert {"gpuloader:", "torch:", "python:"} <= {line[0] for line in lines if line}

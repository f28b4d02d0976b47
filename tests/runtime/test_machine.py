"""The cores and memory that a process has."""

from trainfeed.runtime import machine


def test_container_limits_count(tmp_path, monkeypatch):
    (group := tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/job/step\n")
    (group / "cpu.max").write_text("max 100000")
    for name, text in {
        "cpu.max": "50000 100000",
        "memory.max": "9000",
        "memory.current": "5000",
        "memory.stat": "inactive_file 1000",
    }.items():
        (group.parent / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert (machine.cores(), machine.free_memory()) == (1, 5000)

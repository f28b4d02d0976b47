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


def test_cgroup_v1_counts_the_page_cache_of_child_groups(tmp_path, monkeypatch):
    (group := tmp_path / "memory" / "job").mkdir(parents=True)
    (tmp_path / "own").write_text("4:memory:/job/step\n")
    (group / "memory.limit_in_bytes").write_text("9000")
    (group / "memory.usage_in_bytes").write_text("8000")
    (group / "memory.stat").write_text(
        "inactive_file 1\nactive_file 2\ntotal_inactive_file 3000\ntotal_active_file 500"
    )
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert machine.free_memory() == 4500

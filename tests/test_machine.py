"""Cores and memory are measured within a container's cgroup limits."""

import pytest

from octavo import machine

GIB = 2**30
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
    "sys/fs/cgroup/pod/memory.max": f"{GIB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{GIB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {GIB // 4}\n",
}
VERSION_1 = {
    "proc/self/cgroup": "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{GIB // 2}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{GIB // 4}\n",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_a_containers_limits_bound_cores_and_memory(tmp_path, files):
    assert machine.free_memory(tmp_path) > GIB // 4
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.usable_cores(tmp_path) == 1
    assert machine.free_memory(tmp_path) == GIB // 4

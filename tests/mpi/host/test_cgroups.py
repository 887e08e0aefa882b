import pytest

from cpuinfer.mpi.host.cgroups import cpu_limits, memory_limits
from tests.support.machines import write

V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"

TREES = {
    "v2, limits on a parent": (
        {
            "proc/self/cgroup": "0::/pods/one",
            "proc/self/mountinfo": V2_MOUNT,
            "sys/fs/cgroup/pods/one/cpu.max": "max 100000",
            "sys/fs/cgroup/pods/one/memory.max": "max",
            "sys/fs/cgroup/pods/one/memory.high": "9000",
            "sys/fs/cgroup/pods/one/memory.current": "1000",
            "sys/fs/cgroup/pods/cpu.max": "250000 100000",
            "sys/fs/cgroup/pods/memory.max": "8000",
            "sys/fs/cgroup/pods/memory.current": "5000",
            "sys/fs/cgroup/pods/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 2000",
        },
        [2.5],
        [8000, 6000],
    ),
    "v2, a container's own namespace, over its limit": (
        {
            "proc/self/cgroup": "0::/",
            "proc/self/mountinfo": V2_MOUNT,
            "sys/fs/cgroup/cpu.max": "50000 100000",
            "sys/fs/cgroup/memory.high": "1000",
            "sys/fs/cgroup/memory.current": "1200",
        },
        [0.5],
        [0],
    ),
    "v1 beside v2, a container that sees the host's paths": (
        {
            "proc/self/cgroup": "4:memory:/docker/a b\n3:cpu,cpuacct:/docker/a b\n0::/docker/a b",
            "proc/self/mountinfo": (
                "1 0 0:1 /docker/a\\040b /sys/fs/cgroup/cpu,cpuacct ro - cgroup x rw,cpu,cpuacct\n"
                "2 0 0:2 /docker/a\\040b /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
                "3 0 0:3 / /sys/fs/cgroup/unified ro - cgroup2 cgroup2 rw"
            ),
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "150000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "50000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500",
        },
        [3.0],
        [1500],
    ),
    "v1, unlimited": (
        {
            "proc/self/cgroup": "2:memory:/\n1:cpu:/",
            "proc/self/mountinfo": "1 0 0:1 / /c rw - cgroup cgroup rw,cpu,memory",
            "c/cpu.cfs_quota_us": "-1",
            "c/cpu.cfs_period_us": "100000",
            "c/memory.limit_in_bytes": "9223372036854771712",
        },
        [],
        [],
    ),
    "no cgroups": ({}, [], []),
}


@pytest.mark.parametrize("name", TREES)
def test_limits_are_read_from_every_group_above_the_process(tmp_path, name):
    files, cores, memory = TREES[name]
    write(tmp_path, files)
    assert [limit.amount for limit in cpu_limits(tmp_path)] == cores
    limits = memory_limits(tmp_path)
    assert [limit.amount for limit in limits] == memory
    assert len({limit.group for limit in limits}) == len(limits)

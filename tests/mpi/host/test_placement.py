from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpuinfer.errors import CpuinferError
from cpuinfer.mpi.host.cgroups import Limit
from cpuinfer.mpi.host.confinement import read_resources
from cpuinfer.mpi.host.placement import Resources, place
from cpuinfer.mpi.host.topology import format_list, parse_list, read_topology
from tests.support.machines import GIB, machine, write

MACHINES = {
    "two sockets": ([(0, 8, 64), (1, 8, 32)], 1),
    "smt": ([(0, 8, 64), (1, 8, 64)], 2),
    "sub-numa": ([(0, 4, 16), (0, 4, 16), (1, 4, 16), (1, 4, 16)], 2),
    "memory-only nodes": ([(0, 8, 64), (1, 8, 64), (0, 0, 256), (1, 0, 256)], 1),
    "node without memory": ([(0, 4, 64), (0, 4, 0), (1, 4, 64)], 1),
}


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    return {
        name: read_topology(machine(tmp_path_factory.mktemp("root"), nodes, smt=smt), ())
        for name, (nodes, smt) in MACHINES.items()
    }


@pytest.fixture(autouse=True)
def no_omp_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def rank(cpus="0-31", **more):
    return Resources("host", parse_list(cpus), **more)


def summary(placements):
    return [(format_list(p.cores), p.node) for p in placements]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("two sockets", [("0-7", 0), ("8-15", 1)]),
        ("two sockets", [("0-3", 0), ("4-7", 0), ("8-15", 1)]),
        ("smt", [("0-7", 0), ("8-15", 1)]),
        ("smt", [("0-3", 0), ("4-7", 0), ("8-11", 1), ("12-15", 1)]),
        ("sub-numa", [("0-3", 0), ("4-7", 1), ("8-11", 2), ("12-15", 3)]),
        ("sub-numa", [("0-7", None), ("8-15", None)]),
        ("memory-only nodes", [("0-7", 0), ("8-15", 1)]),
        ("node without memory", [("0-3", 0), ("4-7", None), ("8-11", 2)]),
    ],
)
def test_ranks_spread_over_nodes_with_a_thread_per_physical_core(machines, name, expected):
    topology = machines[name]
    ranks = [rank(memory_nodes=frozenset(topology.node_memory))] * len(expected)
    assert summary(place(topology, ranks)) == expected


def test_a_ranks_memory_is_its_share_of_its_node(machines):
    placements = place(machines["two sockets"], [rank()] * 4)
    assert [p.memory // GIB for p in placements] == [24, 24, 16, 16]
    assert [p.memory // GIB for p in place(machines["memory-only nodes"], [rank()])] == [128]
    assert not any(p.warnings for p in placements)


@pytest.mark.parametrize(("name", "count"), [("sub-numa", 4), ("memory-only nodes", 2)])
def test_a_rank_that_spans_nodes_prints_the_better_command(machines, name, count):
    [placement] = place(machines[name], [rank()])
    assert (format_list(placement.cores), placement.node) == ("0-15", None)
    assert f"mpirun -n {count} cpuinfer" in placement.warnings[0]


def test_a_restricted_cpuset_is_divided_by_its_own_nodes_and_cores(machines):
    placements = place(machines["smt"], [rank("2-3,18,25-27")] * 2)
    assert summary(placements) == [("2-3", 0), ("25-27", 1)]
    assert placements[0].cpus == (2, 3, 18)


def test_numactl_and_omp_num_threads_are_respected(machines, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "10,2")

    def bound(node, cpus):
        files = {"proc/self/numa_maps": f"55d0 bind:{node} file=/usr/bin/python3 N0=4"}
        return read_resources(write(tmp_path / str(node), files), parse_list(cpus), None)

    placements = place(machines["smt"], [bound(1, "8-15,24-31"), bound(0, "0-7,16-23")])
    assert summary(placements) == [("8-15,24-25", 1), ("0-7,16-17", 0)]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("default file=/a:1", ("0-15", None)),
        ("bind:1", ("8-15", 1)),
        ("bind=static:1", ("8-15", 1)),
        ("prefer (many):0", ("0-7", 0)),
        ("prefer:2", ("0-15", 2)),
        ("interleave:0-1", ("0-15", None)),
    ],
)
def test_threads_follow_a_memory_policy(machines, tmp_path, policy, expected):
    write(tmp_path, {"proc/self/numa_maps": f"55d0 {policy} anon=1"})
    allowance = read_resources(tmp_path, parse_list("0-15"), None)
    assert summary(place(machines["memory-only nodes"], [allowance])) == [expected]


def test_a_cpuset_that_allows_only_far_memory_is_obeyed(machines, tmp_path):
    write(tmp_path, {"proc/self/status": "Mems_allowed:\t2\nMems_allowed_list:\t1"})
    [placement] = place(machines["two sockets"], [read_resources(tmp_path, parse_list("0-3"), 2)])
    assert (placement.cores, placement.node, placement.memory) == ((0, 1), 1, 32 * GIB)


def test_a_free_rank_keeps_off_the_cores_of_a_bound_one(machines):
    assert summary(place(machines["two sockets"], [rank(), rank("0-7")])) == [
        ("8-15", 1),
        ("0-7", 0),
    ]


def test_ranks_divide_the_limits_that_they_share(machines):
    shared = rank(cpu_limits=(Limit((0, 1), 5.0),), memory_limits=(Limit((0, 1), 6 * GIB),))
    alone = rank(cpu_limits=(Limit((0, 2), 0.5),), memory_limits=(Limit((0, 2), 4 * GIB),))
    placements = place(machines["two sockets"], [shared, shared, alone])
    assert [(len(p.cores), p.memory // GIB) for p in placements] == [(2, 3), (2, 3), (1, 4)]
    assert not any(p.pinned or p.warnings for p in placements)


@pytest.mark.parametrize(
    ("smt", "ranks", "threads", "expected"),
    [
        (1, 2, None, [("0-63", ""), ("64-127", "")]),
        (1, 2, 63, [("0-62", "63"), ("64-126", "127")]),
        (2, 2, 63, [("0-62", "63,191"), ("64-126", "127,255")]),
        (2, 2, 100, [("0-63,128-163", ""), ("64-127,192-227", "")]),
        (1, 1, 120, [("0-119", "120-127")]),
        (1, 2, 59, []),
    ],
)
def test_leaving_a_few_cores_keeps_the_others_pinned(tmp_path, smt, ranks, threads, expected):
    topology = read_topology(machine(tmp_path, [(0, 64, 256), (1, 64, 256)], smt=smt), ())
    placements = place(topology, [rank("0-255", threads=threads)] * ranks)
    pinned = [p for p in placements if p.pinned or p.spare]
    assert [(format_list(p.cores), format_list(p.spare)) for p in pinned] == expected


def test_a_small_machine_can_leave_a_core_but_a_lone_thread_stays_free(machines):
    [three] = place(machines["two sockets"], [rank("0-3", threads=3)])
    [one] = place(machines["two sockets"], [rank("0-1", threads=1)])
    assert [(p.pinned, p.spare) for p in (three, one)] == [(True, (3,)), (False, ())]


def test_more_threads_than_the_quota_are_given_with_a_warning(machines):
    limited = rank("0-7", cpu_limits=(Limit((0, 1), 2.0),))
    [placement] = place(machines["two sockets"], [replace(limited, threads=10)])
    assert placement.cores == (*range(8), 0, 1)
    assert placement.warnings[0].startswith("10 threads have only 2 CPUs")


def test_more_ranks_than_cores_take_sibling_threads_and_then_share(machines):
    apart = place(machines["smt"], [rank("0-1,16-17")] * 4)
    assert sorted(p.cores for p in apart) == [(0,), (1,), (16,), (17,)]
    crowded = place(machines["smt"], [rank("0-1")] * 3)
    assert [p.cores for p in crowded] == [(0,), (1,), (0,)]
    assert "share CPUs" in crowded[0].warnings[0]


def test_a_host_that_hides_sysfs_has_one_node_of_plain_cores(tmp_path):
    topology = read_topology(write(tmp_path, {"proc/meminfo": "MemAvailable: 1024 kB"}), (3, 4))
    [placement] = place(topology, [rank("3-4")])
    assert (placement.cores, placement.node, placement.memory) == ((3, 4), 0, 2**20)


@pytest.mark.parametrize("text", ["0", "-1", "many"])
def test_a_bad_omp_num_threads_is_named(tmp_path, monkeypatch, text):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    with pytest.raises(CpuinferError, match=f"OMP_NUM_THREADS .* not '{text}'"):
        read_resources(tmp_path, frozenset({0}), None)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    name=st.sampled_from(list(MACHINES)),
    masks=st.lists(st.frozensets(st.integers(0, 11), min_size=1), min_size=1, max_size=3),
    copies=st.integers(1, 7),
)
def test_every_rank_stays_within_what_it_was_given(machines, name, masks, copies):
    ranks = [Resources("host", mask) for mask in masks * copies]
    placements = place(machines[name], ranks)
    assert sum(p.memory for p in placements) <= machines[name].memory
    for allowance, placement in zip(ranks, placements, strict=True):
        assert placement.cores
        assert set(placement.cores) <= set(placement.cpus) <= allowance.cpus
    if len(masks) == 1 and copies <= len(masks[0]):
        cpus = [cpu for placement in placements for cpu in placement.cpus]
        assert sorted(cpus) == sorted(masks[0])


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/limits": f"Max address space         {5 * GIB}  unlimited  bytes"},
        {"proc/self/limits": f"Max data size  {9 * GIB // 2}\nMax address space  unlimited"},
        {
            "proc/sys/vm/overcommit_memory": "2",
            "proc/meminfo": f"CommitLimit: {6 << 20} kB\nCommitted_AS: {2 << 20} kB",
        },
    ],
    ids=["ulimit -v", "ulimit -d", "strict overcommit"],
)
def test_memory_stays_within_the_address_space_that_is_left(tmp_path, files):
    topology = read_topology(machine(tmp_path, [(0, 2, 64)]), ())
    status = f"VmSize:\t {1 << 20} kB\nVmData:\t  {1 << 19} kB"
    allowance = read_resources(write(tmp_path, files | {"proc/self/status": status}), {0, 1}, 2)
    assert allowance.address_space == 4 * GIB
    assert 2 * GIB < place(topology, [allowance])[0].memory < 3 * GIB

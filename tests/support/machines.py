"""sysfs, procfs and cgroup trees of machines, laid out as Linux lays them out."""

from cpuinfer.mpi.host.topology import format_list

GIB = 2**30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def machine(root, nodes, *, smt=1):
    """`nodes` lists (socket, cores, GiB free). Sibling threads are numbered after all the cores."""
    total = sum(cores for _, cores, _ in nodes)
    files = {
        "sys/devices/system/cpu/online": format_list(range(total * smt)),
        "proc/meminfo": f"MemFree: 1 kB\nMemAvailable:   {sum(n[2] for n in nodes) * 2**20} kB",
    }
    first = 0
    for node, (socket, cores, free) in enumerate(nodes):
        cpus = []
        for core in range(first, first + cores):
            siblings = range(core, total * smt, total)
            cpus += siblings
            for cpu in siblings:
                folder = f"sys/devices/system/cpu/cpu{cpu}/topology"
                files[f"{folder}/thread_siblings_list"] = format_list(siblings)
                files[f"{folder}/physical_package_id"] = socket
        first += cores
        kilobytes = {"MemTotal": free << 21, "MemFree": free << 19, "Inactive(file)": free << 19}
        files[f"sys/devices/system/node/node{node}/cpulist"] = format_list(cpus)
        files[f"sys/devices/system/node/node{node}/meminfo"] = "\n".join(
            f"Node {node} {name}:    {amount} kB" for name, amount in kilobytes.items()
        )
    return write(root, files)

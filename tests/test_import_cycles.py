from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports for typing and inside functions count. `lint-imports` only orders whole packages."""
    graph = grimp.build_graph("cpuinfer", "cpuinfer.kernels", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "cpuinfer.loading.start" in imports["cpuinfer.cli.serve"]  # Inside a function.
    TopologicalSorter(imports).prepare()  # Its CycleError lists the circle.

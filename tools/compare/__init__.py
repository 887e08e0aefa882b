"""Measures cpuinfer beside other engines. Run it as `python tools/compare`."""

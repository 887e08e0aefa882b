from cpuinfer.cli.main import main

raise SystemExit(main())

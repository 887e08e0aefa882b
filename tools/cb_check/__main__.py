from cpuinfer.cb_check.main import main

raise SystemExit(main())

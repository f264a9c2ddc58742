from fleetwing.cli.main import main

raise SystemExit(main())

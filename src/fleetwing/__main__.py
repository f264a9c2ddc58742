from fleetwing.cli.start import fleetwing

raise SystemExit(fleetwing())

"""`python -m rollwright`."""

from rollwright.cli import main

raise SystemExit(main())

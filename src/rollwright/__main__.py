"""`python -m rollwright`."""

from rollwright.commands import main

raise SystemExit(main())

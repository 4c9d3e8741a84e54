"""The work of `rollwright check`: find out in about a minute what a run would otherwise show after an hour."""

"""The page that shows runs: read from their folders, then served or exported."""

"""tw.patch."""

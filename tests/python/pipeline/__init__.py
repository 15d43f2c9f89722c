"""`tilewright.pipeline`: schedules, and the Runner."""

"""What `bps doctor`, `plan`, `status` and `timeline` know about slow jobs."""

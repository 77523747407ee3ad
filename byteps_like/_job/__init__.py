"""A rank's life in a job, from init() to its exit."""

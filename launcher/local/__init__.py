"""Starts and supervises a job's processes on one machine."""

"""Starts the core as a rank, a server or a scheduler, and asks a scheduler for its status."""

"""Turns a rank's gradients into those of all ranks: accumulates, checks, joins and averages."""

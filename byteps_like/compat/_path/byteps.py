"""Stands in for the package of this name."""

from byteps_like.compat._aliases import stand_in

stand_in(__name__)

"""Plays the round's real rules in memory under random faults, and checks the fleet's promise."""

from edgefl.harness.rehearsal.play import RehearsalResult, rehearse
from edgefl.harness.rehearsal.promise import BrokenPromise

__all__ = ["BrokenPromise", "RehearsalResult", "rehearse"]

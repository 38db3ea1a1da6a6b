"""Plays the round's real rules in memory under random faults, and checks the fleet's promise."""

from edgefl.harness.rehearsal.play import RehearsalResult
from edgefl.harness.rehearsal.promise import BrokenPromise
from edgefl.harness.rehearsal.seeds import rehearse

__all__ = ["BrokenPromise", "RehearsalResult", "rehearse"]

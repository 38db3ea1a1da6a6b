"""Rehearsals in which an operator also gives new jobs, rolls back, revokes and restores."""

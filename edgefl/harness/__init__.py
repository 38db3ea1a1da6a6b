"""Runs fleets on one machine: simulations, faults and benchmarks."""

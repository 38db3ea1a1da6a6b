"""Brokers, faulty links and rehearsals, for simulations and for tests."""

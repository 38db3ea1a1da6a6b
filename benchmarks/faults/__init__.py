"""How a fleet bears faults. Each part says whether it `met` its target."""

"""What splitting a model gives and costs. Each part says whether it `met` its target."""

"""What pooling experts gives and costs. Each part says whether it `met` its target."""

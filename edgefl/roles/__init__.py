"""What a method may do inside each program, and what the programs offer it there."""

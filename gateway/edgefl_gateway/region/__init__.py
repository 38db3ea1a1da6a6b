"""What a regional gateway has beyond any other: its place in a root's fleet."""

"""A codec, a kind of input and a method for edgefl."""

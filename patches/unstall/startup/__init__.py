"""Getting the patches into a program that knows nothing of them."""

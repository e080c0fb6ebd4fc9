"""Stack frames: capturing and parsing them, whose code each is, and whether a stack shows a wait. Imports no torch."""

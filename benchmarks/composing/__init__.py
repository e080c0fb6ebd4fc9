"""Random healthy Lightning programs, composed from habits, for differential.py."""

"""Coverage-guided fuzzing of the readers of files. `make fuzz` runs it."""

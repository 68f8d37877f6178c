"""The tests. Only `python/` is Python; README.md says what each folder holds."""

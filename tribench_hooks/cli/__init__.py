"""The `tribench` command."""

"""The command line and the package."""

"""The programs behind `examples/`."""

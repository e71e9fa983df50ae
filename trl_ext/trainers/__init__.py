"""Thin subclasses of TRL's trainers, and their configs."""

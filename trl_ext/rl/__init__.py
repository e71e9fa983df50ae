"""The parts of reinforcement learning, as plain objects that need no trainer."""

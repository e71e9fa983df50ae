"""Value-head models, their files on disk, and preparing a model for training."""

"""The fast path: sampling and scoring through the model's own modules, with no work on padding."""

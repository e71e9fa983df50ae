"""The fast path: sampling and scoring through the model's own modules, with no work on padding.

Start reading at `sampling.sample` and `scoring.add_fast_scoring`. Both lay rows end to end (`packing`), run the
backbone with one attention function of ours (`attention`), and project only the tokens that count (`lm_head`).
`preparation.prepare_layers` gives a model quicker layers, and `architectures` says which models are served.
"""

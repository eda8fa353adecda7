"""`dispatch`: the user's own Python model, with each call of a module run as a split graph.

A call is taken apart into tensors and structure (`trees`), and runs a graph that was exported for that structure
(`graphs`). `planning` places the weights once, for the calls that the model is expected to get (`probe`), and `runner`
finds or adds the graph for each real one. All that is known of transformers' conventions is in `text`.
"""

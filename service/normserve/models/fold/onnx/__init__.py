"""Folds batch norms out of ONNX models. Every module here needs the onnx extra.

folding.py runs the whole job, and driver.py decides in which order to try the folds. Three terms recur:

- A *chain* is a run of Mul, Add, Sub and Div nodes with constant operands, which some exporters write for a batch norm.
- A *candidate* is a batch norm or a chain that may be folded. Either one computes x · scale + shift.
- The *map* is that scale and shift (affine.py). A fold carries it from node to node, upstream or downstream, until a
  layer absorbs it into its weights and bias.

A rule that cannot apply raises CannotRewrite, whose message the report prints beside the candidate's name. In those
messages, "it" is the candidate.
"""

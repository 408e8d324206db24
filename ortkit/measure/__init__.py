"""What `optimize`, `compare` and `tune` measure with: one judge of accuracy, one race for speed.

`samples` runs a model on the user's samples, with its state carried along. `judge` studies the
original's answers (`outputs`), sums up how another version's differ (`summary`), and holds that
to `limits`. `metric` is the user's own measure, and `race` times two sides.
"""

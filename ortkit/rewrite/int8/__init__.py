"""Int8 matrix products and convolutions, whose rows do not depend on each other.

No scale is taken over a batch: each is either fixed by calibration or belongs to one row.
What follows a float input has a scale for each row, or else a check that its fixed scales hold.
"""

from ortkit.rewrite.int8.lowering import Int8

__all__ = ["Int8"]

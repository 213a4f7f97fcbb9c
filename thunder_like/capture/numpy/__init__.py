"""NumPy code on arrays that hold data. It is imported only where NumPy has been.

Note [NumPy decides]
Each call is first made by NumPy itself, on zeros with the shapes, strides and dtypes of the real
operands. That *probe* settles all but the values: errors, the dtype and layout of the result,
and whether it is a scalar, a view or one of the operands. A rule then computes only the values,
with torch. Where the two disagree, the call runs natively.
"""

import numpy as np

if int(np.__version__.partition(".")[0]) >= 2:  # before that, dtypes depended on values
    from thunder_like.capture.numpy import handlers  # noqa: F401

"""Constants shared by the GPU and CPU kernels. Polynomials are least-squares fits, lowest power first."""

import math

LOG2_E = math.log2(math.e)
LN_2 = math.log(2)

# log1p(x) / x on [0, 1], to a relative error of 4e-8.
LOG1P_SERIES = (1.0, -0.49999598, 0.3332011, -0.24847297, 0.19114912, -0.1367165, 0.07824101, -0.029477455, 0.00521883)

# 2 ** x on [-0.5, 0.5], to a relative error of 3e-9.
EXP2_SERIES = (1.0, 0.6931472, 0.24022648, 0.05550329, 0.009618373, 0.0013399849, 0.00015370872)

"""A time loop inside one kernel, with the `cell` as its parameter.

`loop` keeps the cell's weight on chip. Its blocks meet through a `cluster`'s shared memory, or as a `block_group`
through global memory. It hands a `narrow` cell to one block, and a very large one to `stepwise` launches. `unweighted`
runs a cell that has no weight.
"""

"""One optimisation run, from the arguments of `minimize` to its `Result`."""

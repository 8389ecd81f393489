"""From a public call to launched kernels: checking, choosing a back end, compiling and replaying."""

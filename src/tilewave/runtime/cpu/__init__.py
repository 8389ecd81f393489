"""What compiles and runs CPU kernels: they are traced from Python into LLVM IR, and shared among threads."""
